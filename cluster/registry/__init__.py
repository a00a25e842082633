"""The registry of names and versions: kept in the store, and mirrored in Redis for requests."""
