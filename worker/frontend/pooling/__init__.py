"""What the front end does only for classifiers and embedders. Start at inputs.py."""
