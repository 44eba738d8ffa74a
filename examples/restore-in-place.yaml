# Takes the running database back to a time. It runs once, when it is created: do not keep it in git.
apiVersion: holdfast.dev/v1
kind: Restore
metadata:
  name: before-the-drop
spec:
  target: {kind: Postgres, name: orders}
  time: 2026-03-01T09:30:00Z
