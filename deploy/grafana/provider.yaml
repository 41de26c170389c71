apiVersion: 1
providers:
  - name: killcord
    type: file
    options: {path: /etc/grafana/dashboards}
