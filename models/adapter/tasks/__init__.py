"""Reads the folder of a classifier or an embedder into a `Task` and a head. Start at reading.py."""
