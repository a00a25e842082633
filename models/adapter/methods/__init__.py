"""PEFT's methods, each of which turns its config and tensors into the loader's forms."""
