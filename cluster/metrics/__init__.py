"""The Prometheus series of `/metrics`, and the request log. No label holds a caller's raw text."""
