"""The gateway's side of the replicas: calls, routing, placement and failover."""
