# For a running Ray cluster: serve deploy deploy/serve.yaml
# docs/deploying.md explains it.

http_options:
  host: 127.0.0.1 # For any other, start every node with LORAFLEET_API_KEY set.
  port: 8000

applications:
  - name: lorafleet
    route_prefix: /
    import_path: lorafleet.cluster.app:build

    # The flags of `lorafleet serve`, with underscores. A change here restarts every replica.
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      redis_url: redis://127.0.0.1:6380 # Ray's head takes port 6379 for itself.
      # With more than one node, all need the same store:
      # store_url: s3://my-bucket/lorafleet

    # A new num_replicas restarts nothing, and loses no request.
    deployments:
      - name: Replica
        num_replicas: 1
        # Cores of its own for each replica. Without this, those on a node share its cores.
        # ray_actor_options: {num_cpus: 8}
