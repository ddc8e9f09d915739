"""The processors that Transformers lacks, for one row, from their definitions."""

import collections

import numpy as np


def penalties(logits, prompt, output, repetition=1.0, presence=0.0, frequency=0.0):
    logits = np.array(logits, np.float64)
    for token in {*prompt, *output}:
        logits[token] *= repetition if logits[token] < 0 else 1 / repetition
    for token, count in collections.Counter(output).items():
        logits[token] -= presence + frequency * count
    return logits


def dry(logits, text, multiplier, base=1.75, allowed_length=2, breakers=()):
    logits, longest = np.array(logits, np.float64), {}
    for place, token in enumerate(text):
        for n in range(1, min(place, 50) + 1):
            if text[place - n : place] == text[-n:] and not {token, *text[-n:]} & set(breakers):
                longest[token] = max(longest.get(token, 0), n)
    for token, n in longest.items():
        if n >= allowed_length:
            logits[token] -= multiplier * base ** (n - allowed_length)
    return logits


def no_repeat(logits, text, size):
    grams = {tuple(text[i : i + size]) for i in range(len(text) - size + 1)}
    start = text[len(text) - size + 1 :]
    return np.where([(*start, token) in grams for token in range(len(logits))], -np.inf, logits)


def pack(allowed):
    """Flags as a bitmask."""
    padded = np.pad(allowed, [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)])
    return np.packbits(padded, axis=-1, bitorder="little").view(np.int32)
