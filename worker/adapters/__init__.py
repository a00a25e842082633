"""Loads adapters from the store into host memory."""
