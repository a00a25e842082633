"""The checks that only a new adapter must pass. Replicas never run them on a stored version."""
