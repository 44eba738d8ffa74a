# Follows the CloudNativePG cluster `orders` of this namespace. Removing `standby` promotes it.
apiVersion: holdfast.dev/v1
kind: Postgres
metadata:
  name: orders-new
spec:
  version: "17"
  storage:
    size: 10Gi
  standby:
    server:
      host: orders-rw
      user: streaming_replica
      secret: orders-source
    slot: holdfast
  # The application keeps its password.
  users:
    - name: app
      passwordSecret: {name: orders-password, key: password}
