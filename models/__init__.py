"""Model definitions, and the readers of base checkpoints, adapters, tokenizers and media."""
