# Three instances. Applications find what they need in the Secret orders-app.
# It waits for the Repository main, and then archives its log there.
apiVersion: holdfast.dev/v1
kind: Postgres
metadata:
  name: orders
spec:
  version: "17"
  instances: 3
  storage:
    size: 1Gi
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 512Mi}
  parameters:
    max_connections: 200
  backup:
    repository: main
