global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: lorafleet
    # One target for each fleet: any gateway answers for all of it.
    static_configs:
      - targets: ["lorafleet:8000"]
    # Once the fleet has a key, /metrics names adapters only to a caller with one. With --keys-file,
    # it needs the admin key. `start`, beside this file, switches the next line on.
    # authorization: {credentials_file: admin-key}
    metric_relabel_configs:
      # Its labels list the adapters of the moment, so each scrape would store a new series.
      - source_labels: [__name__]
        regex: vllm:lora_requests_info
        action: drop
