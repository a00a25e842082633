# Gives the server this machine's NVIDIA GPUs. It needs the NVIDIA Container Toolkit:
#   docker compose -f deploy/compose.yaml -f deploy/compose-gpu.yaml up --build
services:
  lorafleet:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
