"""One replica's work, from a job to its answers. Nothing here knows HTTP, Ray or Redis."""
