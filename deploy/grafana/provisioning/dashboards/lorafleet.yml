apiVersion: 1
providers:
  - name: lorafleet
    folder: lorafleet
    type: file
    options:
      path: /etc/lorafleet/dashboards
