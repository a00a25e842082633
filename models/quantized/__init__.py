"""Readers that turn a quantizer's tensors into a QuantizedWeight, without rounding again."""
