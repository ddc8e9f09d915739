"""Timings, as commands. They are never tests."""
