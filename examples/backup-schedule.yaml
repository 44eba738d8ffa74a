apiVersion: holdfast.dev/v1
kind: BackupSchedule
metadata:
  name: orders-nightly
spec:
  target: {kind: Postgres, name: orders}
  schedule: "0 3 * * *"
  timeZone: Europe/Berlin
  method: Incremental
  retention: {count: 3, window: 14d}
