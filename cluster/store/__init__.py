"""The store: a folder or S3 bucket that holds adapters' files and the registry's journal."""
