"""Reads a PEFT adapter's folder, or refuses it with the reason."""
