"""Logit processors: what changes the logits before the temperature and the filters."""
