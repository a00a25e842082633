# Test a change with: promtool test rules deploy/prometheus/alerts_test.yml
groups:
  - name: lorafleet
    rules:
      - alert: LorafleetDown
        expr: up{job="lorafleet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer."
          action: Read the last line of the server's log, or `serve status`; a failed start says why.

      - alert: LorafleetNoReplica
        expr: lorafleet_replicas == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready, so every request gets a 503.
          action: Look in the log for a replica that cannot start, and at the nodes' free memory.

      - alert: LorafleetServerErrors
        expr: |
          sum by (job) (rate(lorafleet_requests_total{outcome="server_error"}[5m]))
            / sum by (job) (rate(lorafleet_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests fail."
          action: Search the log for server_error, and see whether they share an adapter or a replica.

      - alert: LorafleetRegistryDown
        expr: lorafleet_registry_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Redis is away or being rebuilt, so only the adapters that a gateway already knows are served.
          action: Bring Redis back, empty if need be. If it answers, the gateway's log says why the store cannot rebuild it.

      - alert: LorafleetReplicasFail
        expr: sum by (job) (increase(lorafleet_request_moves_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Replicas keep failing in the middle of requests.
          action: Look for out-of-memory kills on the nodes, and for "It will be replaced" in the log.

      - alert: LorafleetLongQueue
        expr: |
          histogram_quantile(0.95,
            sum by (job, le) (rate(lorafleet_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits more than 5 s for its place in a batch.
          action: Raise --max-loras if `lorafleet status` shows every slot in use, else add replicas.

      - alert: LorafleetKvCacheFull
        expr: |
          sum by (job) (rate(lorafleet_preemptions_total[5m]))
            / sum by (job) (rate(lorafleet_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There is more than one preemption for every ten requests.
          action: Raise --kv-cache-gib if KV use is near 100%, else add replicas.

      - alert: LorafleetAdaptersThrash
        expr: |
          sum by (job) (rate(lorafleet_adapter_evictions_total{tier="host"}[5m]))
            / sum by (job) (rate(lorafleet_adapter_lookups_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More than one request in five pushes another adapter out of memory.
          action: Raise --adapter-cache-gib or add replicas, and pin the adapters that must stay quick.

      - alert: LorafleetLoadsFail
        expr: sum by (job) (increase(lorafleet_adapter_load_failures_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Adapters fail to load from the store.
          action: Read the cause with `lorafleet adapters show`; register a damaged one again.
