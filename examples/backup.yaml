apiVersion: holdfast.dev/v1
kind: Backup
metadata:
  name: before-migration
spec:
  target: {kind: Postgres, name: orders}
