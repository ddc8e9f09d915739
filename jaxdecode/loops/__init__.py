"""Whole generations: sampling, beam search, speculation and streaming."""
