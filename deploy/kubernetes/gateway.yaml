apiVersion: apps/v1
kind: Deployment
metadata: {name: killcord-gateway, namespace: killcord}
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: killcord-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: killcord-gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "7410"}
    spec:
      automountServiceAccountToken: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: killcord-gateway}
      containers:
        - name: killcord
          args: [serve, --host, 0.0.0.0]
          envFrom:
            - configMapRef: {name: killcord-settings}
          env:
            - {name: KILLCORD_HOME, value: /keys}
            - name: KILLCORD_KAFKA_USERNAME
              valueFrom: {secretKeyRef: {name: killcord-gateway, key: username, optional: true}}
            - name: KILLCORD_KAFKA_PASSWORD
              valueFrom: {secretKeyRef: {name: killcord-gateway, key: password, optional: true}}
          ports:
            - {name: http, containerPort: 7410}
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # Not /healthz: a restart does nothing for an outage of Kafka.
          livenessProbe:
            tcpSocket: {port: http}
          # It keeps serving until the Service has stopped sending guards to it.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret: {secretName: killcord-gateway, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata: {name: killcord-gateway, namespace: killcord}
spec:
  selector: {app.kubernetes.io/name: killcord-gateway}
  ports:
    - {name: http, port: 7410, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: killcord-gateway, namespace: killcord}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: killcord-gateway}
