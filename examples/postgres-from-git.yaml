# One manifest for the first install and for the day that the cluster is gone: it starts empty only
# if the Repository holds nothing under this namespace and name.
apiVersion: holdfast.dev/v1
kind: Postgres
metadata:
  name: ledger
spec:
  version: "17"
  storage:
    size: 10Gi
  backup:
    repository: offsite
  restore:
    repository: offsite
    ifMissing: Initialize
