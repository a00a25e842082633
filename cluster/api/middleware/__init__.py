"""The middleware in front of every route: request ids, origin checks, keys and memory limits."""
