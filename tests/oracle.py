"""The filters in NumPy float64, by sorting, straight from their definitions."""

import numpy as np
from scipy import stats


def float64(array):
    return np.asarray(array).astype(np.float32).astype(np.float64)


def weights(logits, temperature=1.0):
    if logits.max() == np.inf:
        return (logits == np.inf).astype(np.float64)
    return np.exp((logits - logits.max()) / (temperature or 1.0))


def kept(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, joint=False, slack=0.0):
    """Which tokens of a valid row stay. `slack` loosens the two filters that rounding can sway."""
    if temperature == 0 or top_k == 1:
        return np.arange(len(logits)) == logits.argmax()
    weight = weights(logits, temperature)
    order = np.argsort(-logits, kind="stable")
    larger = np.searchsorted(-logits[order], -logits, side="left")
    keep = logits > -np.inf
    if top_k > 0:
        keep &= larger < top_k
    if top_p < 1:
        measured = weight if joint else weight * keep
        above = np.concatenate([[0], np.cumsum(measured[order])])[larger]
        keep &= (above < top_p * (1 + slack) * measured.sum()) | (larger == 0)
    return keep & ((weight >= min_p * (1 - slack)) | (larger == 0))


def typical(probs, share, slack=0.0):
    """Which tokens typical sampling keeps. `slack` loosens both what is nearer, and the share."""
    possible = probs > 0
    surprise = -np.log(np.where(possible, probs, 1))
    distance = np.where(possible, np.abs(surprise - probs @ surprise), np.inf)
    order = np.argsort(distance)
    nearer = np.searchsorted(distance[order], distance - slack, "left" if slack >= 0 else "right")
    mass = np.concatenate([[0], np.cumsum(probs[order])])
    if slack < 0:  # Tokens with the very same score never count against each other.
        values, inverse = np.unique(probs, return_inverse=True)
        own = (values * np.bincount(inverse))[inverse]
        return possible & (mass[nearer] - own < share + slack)
    return possible & ((mass[nearer] < share + slack) | (nearer == 0))


def probabilities(logits, temperature=1.0, keep=None, **filters):
    keep = kept(logits, temperature, **filters) if keep is None else keep
    weight = weights(logits, temperature) * keep
    return weight / weight.sum()


def fit(tokens, expected):
    """The p-value of a chi-square test, with rare tokens pooled by rank. 0 if one is impossible."""
    tokens = np.asarray(tokens).ravel()
    if tokens.min() < 0 or (expected[tokens] == 0).any():
        return 0.0
    order = np.argsort(expected)[(expected == 0).sum() :]
    counts, means = (
        np.bincount(tokens, minlength=len(expected))[order],
        expected[order] * len(tokens),
    )
    bins = np.unique(
        np.maximum(np.cumsum(means) // max(50, len(tokens) / 200), 1), return_inverse=True
    )[1]
    counts, means = np.bincount(bins, counts), np.bincount(bins, means)
    return stats.chisquare(counts, means).pvalue if len(means) > 1 else 1.0
