# Each database signs in as its own ServiceAccount, which has the database's name.
apiVersion: holdfast.dev/v1
kind: Repository
metadata:
  name: azure
spec:
  azure:
    account: examplebackups
    container: databases
    credentials: {workloadIdentity: true}
