"""What checkpoints and adapters mean."""
