"""Tokens in, tokens out: the loop that plans a step, runs it and reports it."""
