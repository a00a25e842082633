"""The starting pairs of PiSSA and OLoRA: how they are found, and kept. Start at start.py."""
