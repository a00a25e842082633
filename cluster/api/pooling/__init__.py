"""The routes of classifiers, reward models and embedders, in vLLM's wire format."""
