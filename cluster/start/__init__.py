"""Starts the gateway, the replicas and, where none is given, Ray and Redis."""
