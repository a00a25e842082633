# docker compose -f deploy/compose.yaml up --build
# The API is on port 8000, Grafana on 3000 and Prometheus on 9090, all on loopback.
# FLAGS takes any flags of `lorafleet serve`. FILES names a folder, which the server sees as /files.
# These and any other variables for the server may be kept in deploy/.env.
name: lorafleet

services:
  lorafleet:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    image: lorafleet
    # Remove --allow-keyless before you publish the port beyond loopback.
    command: >-
      serve "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --host=0.0.0.0 --allow-keyless
      --quantization=${QUANTIZATION:-int8} --log-format=json ${FLAGS:-}
    env_file: [{path: .env, required: false}]
    environment:
      LORAFLEET_REDIS_URL: redis://redis:6379
      LORAFLEET_API_KEY: ${LORAFLEET_API_KEY:-}
      LORAFLEET_ADMIN_KEY: ${LORAFLEET_ADMIN_KEY:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data", "${FILES:-files}:/files:ro"]
    shm_size: 256m # For Ray's object store.
    init: true
    stop_grace_period: 45s # Open requests get 25 s.
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=-, "http://127.0.0.1:8000/ready"]
      interval: 10s
      start_period: 10m
    depends_on:
      redis:
        condition: service_healthy

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30

  prometheus:
    image: prom/prometheus:v3.5.0
    entrypoint: [sh, /etc/prometheus/start, --storage.tsdb.path=/prometheus]
    environment: # Once there is a key, /metrics names adapters only to a caller with one.
      LORAFLEET_API_KEY: ${LORAFLEET_API_KEY:-}
      LORAFLEET_ADMIN_KEY: ${LORAFLEET_ADMIN_KEY:-}
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/lorafleet/dashboards/fleet.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/lorafleet/dashboards:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped
    depends_on: [prometheus]

volumes:
  data:
  files: # Empty, in place of FILES.
  redis:
  prometheus:
  grafana:
