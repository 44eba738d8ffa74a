apiVersion: v1
data:
- config
kind: ConfigMap
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-config
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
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
    holdfast.dev/kind: Postgres
  name: db-record
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: apps/v1
kind: Deployment
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  replicas: 2
  revisionHistoryLimit: 1
  selector:
    matchLabels:
      holdfast.dev/kind: Postgres
      holdfast.dev/pooler: db-pooler
  template:
    metadata:
      annotations:
        kubectl.kubernetes.io/default-container: database
      labels:
        holdfast.dev/kind: Postgres
        holdfast.dev/pooler: db-pooler
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  holdfast.dev/kind: Postgres
                  holdfast.dev/pooler: db-pooler
              topologyKey: topology.kubernetes.io/zone
            weight: 100
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  holdfast.dev/kind: Postgres
                  holdfast.dev/pooler: db-pooler
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - args:
        - --database=db
        command:
        - /holdfast-bin/holdfast
        - agent
        - pool
        env:
        - name: HOLDFAST_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: HOLDFAST_POOLING
          value: "{\"mode\":\"Transaction\"}"
        image: ghcr.io/cloudnative-pg/pgbouncer:1.25.2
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
        - containerPort: 5432
          name: postgresql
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
        - mountPath: /holdfast-bin
          name: programs
          readOnly: true
        - mountPath: /holdfast-run
          name: run
        - mountPath: /holdfast-tls
          name: tls
      enableServiceLinks: false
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
      securityContext:
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        runAsGroup: 999
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile:
          type: RuntimeDefault
      serviceAccountName: db-pooler
      volumes:
      - emptyDir: {}
        name: programs
      - emptyDir:
          medium: Memory
        name: run
      - name: tls
        secret:
          defaultMode: 288
          secretName: db-pooler-tls
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  annotations:
    holdfast.dev/size: 1Gi
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-1
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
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
    holdfast.dev/kind: Postgres
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  minAvailable: 2
  selector:
    matchExpressions:
    - key: holdfast.dev/instance
      operator: Exists
    matchLabels:
      holdfast.dev/database: db
      holdfast.dev/kind: Postgres
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      holdfast.dev/kind: Postgres
      holdfast.dev/pooler: db-pooler
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: v1
kind: Pod
metadata:
  annotations:
    holdfast.dev/image: docker.io/library/postgres:17
    kubectl.kubernetes.io/default-container: database
  labels:
    holdfast.dev/database: db
    holdfast.dev/instance: db-1
    holdfast.dev/kind: Postgres
    holdfast.dev/role: primary
    team: shop
  name: db-1
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
      - podAffinityTerm:
          labelSelector:
            matchLabels:
              holdfast.dev/database: db
              holdfast.dev/kind: Postgres
          topologyKey: topology.kubernetes.io/zone
        weight: 100
      - podAffinityTerm:
          labelSelector:
            matchLabels:
              holdfast.dev/database: db
              holdfast.dev/kind: Postgres
          topologyKey: kubernetes.io/hostname
        weight: 100
  containers:
  - args:
    - --database=db
    - --ordinal=1
    - --series=17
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
    - name: PGHOST
      value: /holdfast-run
    - name: PGDATA
      value: /data/postgres
    - name: PSQL_HISTORY
      value: /tmp/psql_history
    image: docker.io/library/postgres:17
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
    - containerPort: 5432
      name: postgresql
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
    fsGroup: 999
    fsGroupChangePolicy: OnRootMismatch
    runAsGroup: 999
    runAsNonRoot: true
    runAsUser: 999
    seccompProfile:
      type: RuntimeDefault
  serviceAccountName: db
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
apiVersion: holdfast.dev/v1
kind: Postgres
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
  pooler: {}
  storage:
    size: 1Gi
  users:
  - name: web
  version: "17"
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
  image: docker.io/library/postgres:17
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
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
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
kind: RoleBinding
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: db-pooler
subjects:
- kind: ServiceAccount
  name: db-pooler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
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
  - db-rw
  resources:
  - services
  verbs:
  - get
  - list
  - watch
  - patch
- apiGroups:
  - ""
  resourceNames:
  - db-app
  - db-tls
  - db-user-holdfast-pooler
  - db-user-web
  resources:
  - secrets
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
rules:
- apiGroups:
  - ""
  resourceNames:
  - db-config
  - db-record
  resources:
  - configmaps
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resourceNames:
  - db-pooler-tls
  - db-user-holdfast-pooler
  resources:
  - secrets
  verbs:
  - get
---
apiVersion: v1
data:
- ca.crt
- database
- host
- jdbc-uri
- password
- pooler-uri
- port
- read-uri
- type
- uri
- username
kind: Secret
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-app
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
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
    holdfast.dev/kind: Postgres
  name: db-ca
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: v1
data:
- ca.crt
- tls.crt
- tls.key
kind: Secret
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler-tls
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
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
    holdfast.dev/kind: Postgres
  name: db-tls
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: v1
data:
- ca.crt
- database
- host
- jdbc-uri
- password
- pooler-uri
- port
- read-uri
- type
- uri
- username
kind: Secret
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-user-holdfast-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: v1
data:
- ca.crt
- database
- host
- jdbc-uri
- password
- pooler-uri
- port
- read-uri
- type
- uri
- username
kind: Secret
metadata:
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-user-web
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: v1
kind: ServiceAccount
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-pooler
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  ports:
  - name: postgresql
    port: 5432
  selector:
    holdfast.dev/kind: Postgres
    holdfast.dev/pooler: db-pooler
  type: ClusterIP
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-ro
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  ports:
  - name: postgresql
    port: 5432
  selector:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
    holdfast.dev/role: replica
  type: ClusterIP
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: db-rw
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  ports:
  - name: postgresql
    port: 5432
  publishNotReadyAddresses: true
  type: ClusterIP
---
apiVersion: v1
kind: Service
metadata:
  annotations: {}
  labels:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  name: old
  namespace: shop
  ownerReferences:
  - apiVersion: holdfast.dev/v1
    controller: true
    kind: Postgres
    name: db
spec:
  ports:
  - name: postgresql
    port: 5432
    targetPort: postgresql
  selector:
    holdfast.dev/database: db
    holdfast.dev/kind: Postgres
  type: ClusterIP
