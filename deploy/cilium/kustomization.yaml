# Quarantine on Kubernetes. It needs Cilium 1.16 or later, installed with envoyConfig.enabled=true.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - honeypot-listener.yaml
  - quarantine.yaml
