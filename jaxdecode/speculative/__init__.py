"""Speculative decoding steps: arrays in, arrays out, no model."""
