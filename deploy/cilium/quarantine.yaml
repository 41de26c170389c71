# What a pod may do once the enforcer has labelled it.
#
# Allow rules add up, so leaving something out of `egress` would not take it from a pod that another policy allows it.
# Deny wins, even over a redirect, so the denials cover everything but the ports that are redirected or kept.
apiVersion: cilium.io/v2
kind: CiliumClusterwideNetworkPolicy
metadata:
  name: killcord-quarantine
spec:
  endpointSelector:
    matchLabels: {killcord/quarantine: "true"}

  egress:
    # A redirect outranks a plain allow, and priority 1 outranks any other policy's proxy.
    - toEntities: [all]
      toPorts:
        - ports:
            - {port: "80", protocol: TCP}
            - {port: "443", protocol: TCP}
          listener:
            envoyConfig: {kind: CiliumClusterwideEnvoyConfig, name: killcord-honeypot}
            name: honeypot
            priority: 1
    - toEndpoints:
        - matchLabels: {io.kubernetes.pod.namespace: kube-system, k8s-app: kube-dns}
      toPorts:
        - ports:
            - {port: "53", protocol: UDP}
            - {port: "53", protocol: TCP}
    # The gateway, for the agent's guard, and the honeypot.
    - toEndpoints:
        - matchLabels: {io.kubernetes.pod.namespace: killcord}
      toPorts:
        - ports:
            - {port: "7410", protocol: TCP}
            - {port: "7419", protocol: TCP}

  egressDeny:
    - toEntities: [all]
      toPorts:
        - ports:
            - {port: "1", endPort: 52, protocol: TCP}
            - {port: "54", endPort: 79, protocol: TCP}
            - {port: "81", endPort: 442, protocol: TCP}
            - {port: "444", endPort: 7409, protocol: TCP}
            - {port: "7411", endPort: 7418, protocol: TCP}
            - {port: "7420", endPort: 65535, protocol: TCP}
            - {port: "1", endPort: 52, protocol: UDP}
            - {port: "54", endPort: 65535, protocol: UDP}
            - {port: "1", endPort: 65535, protocol: SCTP}
    - toEntities: [all]
      icmps:
        - fields:
            - {family: IPv4, type: 8}
            - {family: IPv6, type: 128}
    # The ports that are kept lead nowhere else.
    - toEntities: [world, host, remote-node, kube-apiserver, ingress, unmanaged]
      toPorts:
        - ports:
            - {port: "53", protocol: UDP}
            - {port: "53", protocol: TCP}
            - {port: "7410", protocol: TCP}
            - {port: "7419", protocol: TCP}
    - toEndpoints:
        - matchExpressions:
            - {key: io.kubernetes.pod.namespace, operator: NotIn, values: [kube-system]}
        - matchExpressions:
            - {key: k8s-app, operator: NotIn, values: [kube-dns]}
      toPorts:
        - ports:
            - {port: "53", protocol: UDP}
            - {port: "53", protocol: TCP}
    - toEndpoints:
        - matchExpressions:
            - {key: io.kubernetes.pod.namespace, operator: NotIn, values: [killcord]}
      toPorts:
        - ports:
            - {port: "7410", protocol: TCP}
            - {port: "7419", protocol: TCP}

  # Data could also leave in the answer to a connection made to the pod. Its own node may still probe it.
  ingressDeny:
    - fromEntities: [world, remote-node, ingress]
    - fromEndpoints:
        - matchExpressions:
            - {key: io.kubernetes.pod.namespace, operator: Exists}
