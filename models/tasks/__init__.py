"""The tasks other than generation: classifiers, reward models and embedders."""
