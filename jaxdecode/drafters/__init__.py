"""Guessing the next tokens, for the target to verify."""
