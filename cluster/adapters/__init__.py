"""The way of an adapter: from its source, through the checks, to the store and the registry."""
