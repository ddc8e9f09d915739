import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd

KEY = jax.random.key(0)


def drafts(drafter, prompt, output, count=3):
    tokens, lengths = jnp.array([[*output, -1]]), jnp.array([len(output)])
    request = jd.DraftRequest(
        KEY[None], tokens, lengths, jnp.array([count]), jd.SamplingParams(), count, 50, None
    )
    state = drafter.init(jnp.array([prompt]), count)
    return jax.jit(type(drafter).propose)(drafter, state, request)[0].tokens[0].tolist()


def test_the_most_frequent_continuation_beats_the_latest():
    prompt = [1, 5, 6, 7, 1, 5, 6, 8, 1, 5, 6, 8, 1, 9, 9, 9]
    assert drafts(jd.PromptLookup(), prompt, [2, 1]) == [5, 6, 8]


@pytest.mark.parametrize(
    "corpus",
    [
        [[4, 1, 2, 3], [7, 8]],
        np.array([[4, 1, 2, 3], [7, 8, -1, -1]]),
        jnp.array([[[4, 1, 2, 3], [7, 8, -1, -1]]]),
        [jnp.array([4, 1, 2, 3]), jnp.array([7, 8])],
    ],
    ids=["lists", "numpy", "samples", "arrays"],
)
def test_no_match_or_draft_crosses_the_end_of_a_text(corpus):
    drafter = jd.PromptLookup(corpus=corpus)
    assert drafts(drafter, [9, 9], [0, 1]) == [2, 3, -1]
    assert drafts(drafter, [9, 9], [0, 8]) == [-1, -1, -1]
    assert drafts(jd.PromptLookup(2, corpus=corpus), [9, 9], [3, 7]) == [-1, -1, -1]


def test_a_draft_goes_as_far_as_the_evidence():
    drafter, text = jd.PromptLookup(min_chance=0.3), list(range(10, 40))
    lengths = [
        sum(token >= 0 for token in drafts(drafter, text, [0] * (8 - n) + text[8 - n : 8], 12))
        for n in (1, 2, 4, 8)
    ]
    assert lengths[0] == 0 and lengths == sorted(set(lengths)) and lengths[-1] == 12
    # One token is enough if it has always been followed alike, but not if it has not.
    assert drafts(drafter, [1, 2, 3] * 9, [0, 1]) == [2, 3, 1]
    assert drafts(drafter, [1, 2, 1, 3, 1, 4, 1, 5], [0, 1]) == [-1, -1, -1]


@pytest.mark.parametrize(
    "options",
    [{"corpus": "text"}, {"corpus": 3}, {"corpus": [[-2]]}, {"min_chance": 2}, {"min_chance": [0]}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must"):
        jd.PromptLookup(**options)
