# An Envoy listener on every node, which passes whatever it is given to the honeypot.
apiVersion: cilium.io/v2
kind: CiliumClusterwideEnvoyConfig
metadata:
  name: killcord-honeypot
spec:
  backendServices:
    - {name: killcord-honeypot, namespace: killcord}
  resources:
    - "@type": type.googleapis.com/envoy.config.listener.v3.Listener
      name: honeypot
      filter_chains:
        - filters:
            - name: envoy.filters.network.tcp_proxy
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.tcp_proxy.v3.TcpProxy
                stat_prefix: killcord_honeypot
                cluster: killcord/killcord-honeypot
    - "@type": type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: killcord/killcord-honeypot
      type: EDS
      connect_timeout: 5s
