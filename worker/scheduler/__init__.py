"""Decides what each step runs. It holds no tensors, threads or clocks."""
