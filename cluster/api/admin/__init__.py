"""Routes that change adapters, and those for operators."""
