"""One replica's engine: tokens in, tokens out."""
