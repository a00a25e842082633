"""Each model family is a function from its transformers config to a DecoderSpec.

A family is named after its `model_type`. It starts from the nearest family and states what differs.
"""
