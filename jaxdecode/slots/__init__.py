"""Requests that come and go, over any of the loops."""
