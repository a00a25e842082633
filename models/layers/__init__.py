"""The blocks that decoder layers are made of."""
