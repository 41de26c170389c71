apiVersion: apps/v1
kind: Deployment
metadata: {name: killcord-enforcer, namespace: killcord}
spec:
  # Its steps can be repeated safely, so the old and the new may overlap.
  replicas: 1
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: killcord-enforcer}
  template:
    metadata:
      labels: {app.kubernetes.io/name: killcord-enforcer}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7418"}
    spec:
      serviceAccountName: killcord-enforcer
      containers:
        - name: killcord
          # For each further namespace of agents, add a --namespace here and a RoleBinding below.
          args: [enforce, --kubernetes, --namespace, agents, --name, cluster, --metrics-port, "7418", --host, 0.0.0.0]
          envFrom:
            - configMapRef: {name: killcord-settings}
          env:
            - {name: KILLCORD_HOME, value: /keys}
            - name: KILLCORD_KAFKA_USERNAME
              valueFrom: {secretKeyRef: {name: killcord-enforcer, key: username, optional: true}}
            - name: KILLCORD_KAFKA_PASSWORD
              valueFrom: {secretKeyRef: {name: killcord-enforcer, key: password, optional: true}}
          ports:
            - {name: http, containerPort: 7418}
          # The port opens once it has read the kills in force.
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /metrics, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: killcord-enforcer, defaultMode: 0440}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: killcord-enforcer, namespace: killcord}
---
# Whoever can patch a workload can run anything in its namespace, so this is bound one namespace at a time.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: killcord-enforcer}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, patch, delete]}
  - {apiGroups: [apps], resources: [deployments, statefulsets, replicasets, daemonsets], verbs: [list, patch]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list, patch]}
  - {apiGroups: [cilium.io], resources: [ciliumendpoints], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: killcord-enforcer, namespace: agents}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: killcord-enforcer}
subjects:
  - {kind: ServiceAccount, name: killcord-enforcer, namespace: killcord}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: killcord-quarantine-reader}
rules:
  - apiGroups: [cilium.io]
    resources: [ciliumclusterwidenetworkpolicies, ciliumclusterwideenvoyconfigs]
    resourceNames: [killcord-quarantine, killcord-honeypot]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: killcord-quarantine-reader}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: killcord-quarantine-reader}
subjects:
  - {kind: ServiceAccount, name: killcord-enforcer, namespace: killcord}
