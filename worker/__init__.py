"""One replica, with no knowledge of HTTP, Ray or Redis."""
