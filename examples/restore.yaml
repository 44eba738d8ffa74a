# A new database with the content of a Backup. It waits until that has completed.
apiVersion: holdfast.dev/v1
kind: Postgres
metadata:
  name: orders-copy
spec:
  version: "17"
  instances: 1
  storage:
    size: 1Gi
  restore:
    backup: before-migration
