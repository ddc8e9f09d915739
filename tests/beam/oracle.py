"""Beam search over Python lists, from its rules."""

import itertools

import numpy as np
from scipy.special import log_softmax


def search(
    logits_after, width, steps, *, pool=True, eos=(), penalty=1.0, mode=0, diversity=0.0, gaps=None
):
    """The hypotheses as (score, tokens), best first. `logits_after` takes a list of tokens.

    `gaps` collects how far apart neighbouring candidates ranked.
    """
    live, ended = [(0.0, [])], []

    def is_over(tokens):
        return bool(tokens) and tokens[-1] in eos

    def score(total, length):
        return total / length**penalty

    for length in range(1, steps + 1):
        candidates = []
        for parent, (total, tokens) in enumerate(live):
            if is_over(tokens):
                options = [(total, tokens)]
            else:
                logprobs = log_softmax(np.asarray(logits_after(tokens), np.float64))
                options = [(total + p, [*tokens, t]) for t, p in enumerate(logprobs) if p > -np.inf]
            candidates += [(option[0] + diversity * parent, option) for option in options]
        candidates.sort(key=lambda pair: -pair[0])
        ranked = [option for _, option in candidates]
        if gaps is not None:
            gaps.extend(-np.diff([key for key, _ in candidates[: width + 10]]))
        if not pool:
            live = ranked[:width]
            continue
        leaders = [
            (score(t, length), s) for t, s in ranked[:width] if is_over(s) or length == steps
        ]
        ended = sorted(ended + leaders, key=lambda pair: -pair[0])[:width]
        live = [option for option in ranked if not is_over(option[1])][:width]
        if not live:
            break
        hope = score(max(t for t, _ in live), steps if mode == 2 and penalty > 0 else length)
        if len(ended) == width and (mode == 1 or hope <= ended[-1][0]):
            break
    if not pool:
        ended = [(score(total, len(tokens)), tokens) for total, tokens in live]
    ended.sort(key=lambda pair: -pair[0])
    if gaps is not None:
        gaps.extend(5 * (a - b) / (1e-9 - b) for (a, _), (b, _) in itertools.pairwise(ended))
    return ended


def assert_beams(beams, request, expected):
    """Checks one request of a `Beams`, empty places included."""
    tokens, empty = np.asarray(beams.tokens[request]), beams.tokens.shape[1] - len(expected)
    assert [row[row >= 0].tolist() for row in tokens] == [s for _, s in expected] + [[]] * empty
    scores = [score for score, _ in expected] + [-np.inf] * empty
    np.testing.assert_allclose(beams.scores[request], scores, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(beams.lengths[request], (tokens >= 0).sum(1))
    np.testing.assert_array_equal(np.asarray(beams.logprobs[request])[tokens < 0], 0)
