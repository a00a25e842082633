"""The one way of an adapter from its files into an engine's host memory. Start at cache.py."""
