"""The `lorafleet` commands that start no server."""
