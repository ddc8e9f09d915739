"""Whole generations, on any model that meets the contract in `model.py`."""
