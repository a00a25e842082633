"""Loads adapters from their files into an engine's host memory. Start at cache.py."""
