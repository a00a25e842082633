"""Runs a step's plan on every rank, and samples the next tokens."""
