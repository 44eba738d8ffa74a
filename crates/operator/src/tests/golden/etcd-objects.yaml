apiVersion: v1
data:
- config
kind: ConfigMap
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-config
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
---
apiVersion: v1
data:
- createdFor
- decision
- generation
- image
- record
- report-1
- report-2
- report-3
- seeded
- volumes
kind: ConfigMap
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-record
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
---
apiVersion: holdfast.dev/v1
kind: Etcd
metadata:
  name: db
  namespace: shop
spec:
  aliases:
  - name: old
    to: Instances
  deletionPolicy: Delete
  podTemplate:
    metadata:
      labels:
        team: shop
    spec:
      nodeSelector:
        pool: db
  storage:
    size: 1Gi
  version: "3.5.16"
status:
  conditions:
  - message: db-1 takes writes
    observedGeneration: 2
    reason: Serving
    status: "True"
    type: Ready
  - message: every instance is ready
    observedGeneration: 2
    reason: Healthy
    status: "True"
    type: Healthy
  - message: each commit is on 2 volumes
    observedGeneration: 2
    reason: Replicated
    status: "True"
    type: Durable
  - message: "the log is not archived, so at most a Backup can be restored: set spec.backup.repository"
    observedGeneration: 2
    reason: NotArchived
    status: "False"
    type: Recoverable
  - message: every instance runs the current spec
    observedGeneration: 2
    reason: UpToDate
    status: "False"
    type: Progressing
  - message: no volume is 80% full
    observedGeneration: 2
    reason: Room
    status: "False"
    type: DiskPressure
  durability: Strict
  epoch: 1
  image: gcr.io/etcd-development/etcd:v3.5.16
  instances:
  - name: db-1
    node: node-of-db-1
    ready: true
    state: it runs
  - name: db-2
    node: node-of-db-2
    ready: true
    state: it runs
  - name: db-3
    node: node-of-db-3
    ready: true
    state: it runs
  lineage: first
  observedGeneration: 2
  origin:
    type: Initialized
  primary: db-1
  readyInstances: 3
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  annotations:
    holdfast.dev/size: 1Gi
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-1
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
spec:
  accessModes:
  - ReadWriteOnce
  resources:
    requests:
      storage: 1Gi
  volumeName: db-1
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
spec:
  minAvailable: 2
  selector:
    matchExpressions:
    - key: holdfast.dev/instance
      operator: Exists
    matchLabels:
      holdfast.dev/database: db
      holdfast.dev/kind: Etcd
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: Pod
metadata:
  annotations:
    holdfast.dev/image: gcr.io/etcd-development/etcd:v3.5.16
    kubectl.kubernetes.io/default-container: database
  labels:
    holdfast.dev/database: db
    holdfast.dev/instance: db-1
    holdfast.dev/kind: Etcd
    holdfast.dev/peers: db
    holdfast.dev/role: primary
    team: shop
  name: db-1
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
spec:
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
      - podAffinityTerm:
          labelSelector:
            matchLabels:
              holdfast.dev/database: db
              holdfast.dev/kind: Etcd
          topologyKey: topology.kubernetes.io/zone
        weight: 100
      - podAffinityTerm:
          labelSelector:
            matchLabels:
              holdfast.dev/database: db
              holdfast.dev/kind: Etcd
          topologyKey: kubernetes.io/hostname
        weight: 100
  containers:
  - args:
    - --database=db
    - --ordinal=1
    - --series=3.5
    - --volumes-of=db
    - --tls="Generated"
    command:
    - /holdfast-bin/holdfast
    - agent
    - run
    env:
    - name: HOLDFAST_NAMESPACE
      valueFrom:
        fieldRef:
          fieldPath: metadata.namespace
    - name: HOLDFAST_POD_UID
      valueFrom:
        fieldRef:
          fieldPath: metadata.uid
    - name: HOLDFAST_ADDRESS
      valueFrom:
        fieldRef:
          fieldPath: status.podIP
    - name: HOLDFAST_CLAIM_UID
    - name: ETCDCTL_ENDPOINTS
      value: unix:///holdfast-run/etcd.sock
    image: gcr.io/etcd-development/etcd:v3.5.16
    imagePullPolicy: IfNotPresent
    livenessProbe:
      failureThreshold: 6
      httpGet:
        path: /livez
        port: 8471
      periodSeconds: 10
      timeoutSeconds: 5
    name: database
    ports:
    - containerPort: 2379
      name: etcd-client
    - containerPort: 8471
      name: holdfast
    readinessProbe:
      failureThreshold: 2
      httpGet:
        path: /readyz
        port: 8471
      periodSeconds: 1
      timeoutSeconds: 5
    resources: {}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop:
        - ALL
      readOnlyRootFilesystem: true
    volumeMounts:
    - mountPath: /data
      name: data
    - mountPath: /holdfast-bin
      name: programs
      readOnly: true
    - mountPath: /holdfast-run
      name: run
    - mountPath: /dev/shm
      name: shm
    - mountPath: /tmp
      name: tmp
    - mountPath: /holdfast-tls
      name: tls
  enableServiceLinks: false
  hostname: db-1
  initContainers:
  - args:
    - agent
    - copy
    - /holdfast-bin/holdfast
    command:
    - /holdfast
    image: holdfast:1
    imagePullPolicy: IfNotPresent
    name: agent
    resources: {}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities:
        drop:
        - ALL
      readOnlyRootFilesystem: true
    volumeMounts:
    - mountPath: /holdfast-bin
      name: programs
  nodeName: node-of-db-1
  nodeSelector:
    pool: db
  securityContext:
    fsGroup: 65532
    fsGroupChangePolicy: OnRootMismatch
    runAsGroup: 65532
    runAsNonRoot: true
    runAsUser: 65532
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: db
  subdomain: db-peers
  terminationGracePeriodSeconds: 300
  volumes:
  - name: data
    persistentVolumeClaim:
      claimName: db-1
  - emptyDir:
      medium: Memory
    name: programs
  - emptyDir:
      medium: Memory
    name: run
  - emptyDir:
      medium: Memory
    name: shm
  - emptyDir: {}
    name: tmp
  - name: tls
    secret:
      defaultMode: 288
      secretName: db-tls
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: db
subjects:
- kind: ServiceAccount
  name: db
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
rules:
- apiGroups:
  - ""
  resourceNames:
  - db-config
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resourceNames:
  - db-record
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - ""
  resourceNames:
  - db-tls
  resources:
  - secrets
  verbs:
  - get
---
apiVersion: v1
data:
- ca.crt
- endpoints
- tls.crt
- tls.key
kind: Secret
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-app
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
---
apiVersion: v1
data:
- ca.crt
- ca.key
kind: Secret
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-ca
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
---
apiVersion: v1
data:
- ca.crt
- tls.crt
- tls.key
kind: Secret
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-tls
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-client
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
spec:
  ports:
  - name: etcd-client
    port: 2379
  selector:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
    holdfast.dev/peers: db
  type: ClusterIP
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: db-peers
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
spec:
  clusterIP: None
  ports:
  - name: etcd-client
    port: 2379
  - name: etcd-server
    port: 2380
  publishNotReadyAddresses: true
  selector:
    holdfast.dev/peers: db
  type: ClusterIP
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  name: old
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Etcd
    name: db
spec:
  ports:
  - name: etcd-client
    port: 2379
    targetPort: etcd-client
  selector:
    holdfast.dev/database: db
    holdfast.dev/kind: Etcd
  type: ClusterIP
