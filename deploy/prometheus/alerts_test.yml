# In each case the fleet is sound for nine minutes, and then has one fault.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - series: 'up{job="lorafleet", instance="a"}'
        values: 1+0x9 0+0x40
    promql_expr_test:
      - &quiet
        expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetDown"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_replicas{job="lorafleet"}'
        values: 2 2 2 0 2+0x5 0+0x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetNoReplica"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_registry_up{job="lorafleet"}'
        values: 1 1 1 0 1+0x5 0+0x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetRegistryDown"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_requests_total{job="lorafleet", outcome="ok"}'
        values: 0+100x50
      - series: 'lorafleet_requests_total{job="lorafleet", outcome="server_error"}'
        values: 0+1x9 19+10x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetServerErrors"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_request_moves_total{job="lorafleet"}'
        values: 0+0x9 1+1x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetReplicasFail"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_queue_time_seconds_bucket{job="lorafleet", le="1"}'
        values: 0+100x9 950+50x40
      - series: 'lorafleet_queue_time_seconds_bucket{job="lorafleet", le="10"}'
        values: 0+100x50
      - series: 'lorafleet_queue_time_seconds_bucket{job="lorafleet", le="+Inf"}'
        values: 0+100x50
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetLongQueue"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_requests_total{job="lorafleet", outcome="ok"}'
        values: 0+100x50
      - series: 'lorafleet_preemptions_total{job="lorafleet"}'
        values: 0+5x9 75+30x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetKvCacheFull"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_adapter_lookups_total{job="lorafleet", tier="store"}'
        values: 0+100x50
      - series: 'lorafleet_adapter_evictions_total{job="lorafleet", tier="device"}'
        values: 0+90x50
      - series: 'lorafleet_adapter_evictions_total{job="lorafleet", tier="host"}'
        values: 0+10x9 140+50x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetAdaptersThrash"}', value: 1}]

  - interval: 1m
    input_series:
      - series: 'lorafleet_adapter_load_failures_total{job="lorafleet"}'
        values: 0+0x9 1+1x40
    promql_expr_test:
      - *quiet
      - expr: *firing
        eval_time: 40m
        exp_samples: [{labels: '{alertname="LorafleetLoadsFail"}', value: 1}]
