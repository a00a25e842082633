"""What every request passes before its route: its id, origin, key and memory limit."""
