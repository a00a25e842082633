"""Turns a chat into a prompt, with its adapter's template."""
