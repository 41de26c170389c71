# It takes hostile input, so it holds no key and can reach nothing.
apiVersion: apps/v1
kind: Deployment
metadata: {name: killcord-honeypot, namespace: killcord}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: killcord-honeypot}
  template:
    metadata:
      labels: {app.kubernetes.io/name: killcord-honeypot}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: killcord
          args: [honeypot, --host, 0.0.0.0, --evidence, /evidence/evidence.jsonl]
          ports:
            - {name: tcp, containerPort: 7419}
          # Only at start, since every connection is recorded.
          startupProbe:
            tcpSocket: {port: tcp}
            periodSeconds: 2
            failureThreshold: 60
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: evidence, mountPath: /evidence}
      volumes:
        - name: evidence
          persistentVolumeClaim: {claimName: killcord-evidence}
---
apiVersion: v1
kind: Service
metadata: {name: killcord-honeypot, namespace: killcord}
spec:
  selector: {app.kubernetes.io/name: killcord-honeypot}
  ports:
    - {name: tcp, port: 7419, targetPort: tcp}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: killcord-evidence, namespace: killcord}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: killcord-honeypot, namespace: killcord}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: killcord-honeypot}
  policyTypes: [Egress]
