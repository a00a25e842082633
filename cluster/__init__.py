"""The server around the engine: HTTP gateway, adapter registry, routing and Ray replicas."""
