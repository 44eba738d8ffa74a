# Encrypted backups in a bucket. First create the two Secrets:
#   kubectl create secret generic aws --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   age-keygen -o backup.key && kubectl create secret generic backup-key --from-file identity=backup.key
# Keep backup.key outside the cluster: nothing can be restored without it.
apiVersion: holdfast.dev/v1
kind: Repository
metadata:
  name: offsite
spec:
  s3:
    bucket: my-backups
    prefix: holdfast
    region: eu-west-1
    credentials: {secret: aws}
  encryption: {secret: backup-key}
