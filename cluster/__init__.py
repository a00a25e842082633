"""Who serves what, and how people reach it."""
