"""What `/metrics` says. No label's value comes from a caller."""
