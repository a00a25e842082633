"""The routes that manage adapters, and the routes for health, metrics and cluster status."""
