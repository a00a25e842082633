"""A base model's files, and how their weights reach a back end."""
