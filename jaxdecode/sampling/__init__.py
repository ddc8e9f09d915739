"""Sampling steps: arrays in, arrays out, no model."""
