# In another cluster: replays the archive of shop/orders, which the Repository `far` reaches.
apiVersion: holdfast.dev/v1
kind: Postgres
metadata:
  name: orders
spec:
  version: "17"
  storage:
    size: 10Gi
  standby:
    repository: far
    source: shop/orders
