# Backups on a volume in this namespace. Deleting the namespace destroys them.
apiVersion: holdfast.dev/v1
kind: Repository
metadata:
  name: main
spec:
  volume:
    size: 2Gi
