# Applications use the Secret web-app with the host web-pooler, or web-pooler-ro for reads.
apiVersion: holdfast.dev/v1
kind: Postgres
metadata:
  name: web
spec:
  version: "17"
  storage:
    size: 1Gi
  pooler:
    instances: 2
    parameters:
      default_pool_size: 30
    resources:
      requests: {cpu: 100m, memory: 64Mi}
  readPooler:
    mode: Session
