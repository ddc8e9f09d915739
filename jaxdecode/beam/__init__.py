"""Beam search steps: arrays in, arrays out, no model."""
