"""The blocks that decoder layers are made of. `block.py` says what a block must provide."""
