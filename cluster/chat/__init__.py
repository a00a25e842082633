"""What depends on a chat template. It runs on the replica, which has the adapter's files."""
