"""The replica, and the gateway's side of it: routing, placement and failover."""
