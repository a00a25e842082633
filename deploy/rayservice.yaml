# For the KubeRay operator: kubectl apply -f deploy/rayservice.yaml
# Push the image of deploy/Dockerfile and name it below, twice. Then make the Secret:
#   kubectl create secret generic lorafleet --from-literal=LORAFLEET_REDIS_URL=redis://... \
#     --from-literal=LORAFLEET_API_KEY=... --from-literal=LORAFLEET_ADMIN_KEY=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
# The API and /metrics are then at lorafleet-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: lorafleet
spec:
  # After an upgrade, the old cluster's open requests get as long as a replica's drain, and more.
  rayClusterDeletionDelaySeconds: 150
  serveConfigV2: |
    http_options:
      host: 0.0.0.0 # So the gateways start only if the Secret has a key.
      port: 8000
    applications:
      - name: lorafleet
        route_prefix: /
        import_path: lorafleet.cluster.app:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          quantization: int8
          store_url: s3://my-bucket/lorafleet
          log_format: json
          replicas: 2 # Keep these two equal to the workers' minReplicas and maxReplicas.
          max_replicas: 8
        deployments:
          - name: Replica
            ray_actor_options: {num_cpus: 8} # A whole worker pod.
          - name: Gateway
            num_replicas: 2
            max_replicas_per_node: 1

  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true # Serve adds a replica, and this adds its pod.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # No replica runs here.
      template:
        spec:
          containers:
            - name: ray-head
              image: my-registry/lorafleet:0.2.0
              envFrom:
                - secretRef: {name: lorafleet}
              env:
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {cpu: "2", memory: 6Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: my-registry/lorafleet:0.2.0
                envFrom:
                  - secretRef: {name: lorafleet}
                resources:
                  requests: {cpu: "8", memory: 16Gi}
                  limits: {cpu: "8", memory: 16Gi}
