"""Adapter registration: copy the files from a source, check them, store them and publish them."""
