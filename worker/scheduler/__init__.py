"""The scheduler, which decides what each step runs. It holds no tensors, threads or clocks."""
