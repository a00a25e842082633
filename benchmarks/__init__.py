"""One workload and one measure for several multi-LoRA systems. Run `python -m benchmarks`."""
