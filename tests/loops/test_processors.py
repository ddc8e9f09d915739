"""Processors in all three loops, against exhaustive enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxdecode as jd
from tests import oracle as filters
from tests import toys
from tests.processors import oracle

KEY, PROMPT, NEGATIVE, LENGTH = jax.random.key(0), [0, 1], [2], 5
TABLE = toys.random_table(3, spread=1.0)
TREE = jd.Tree.from_choices([[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0]])
PROCESSORS = [
    jd.StopSequences([[1, 2, 2], [2, 0, 0]]),  # The first must not match across the prompt's end.
    jd.NoRepeatNgram(3),
    jd.Penalties(repetition=1.2, frequency=0.3),
    jd.Guidance(1.5, negative_prompts=NEGATIVE),
]


def scores_after(output):
    p, n = (log_softmax(TABLE[*[0, *start, *output][-2:]]) for start in (PROMPT, NEGATIVE))
    penalised = oracle.penalties(n + 1.5 * (p - n), PROMPT, output, 1.2, 0, 0.3)
    return oracle.no_repeat(penalised, PROMPT + output, 3)


def enumerate_outputs(normalise, output=(), total=0.0):
    """Each possible output, and its sum of scores."""
    if len(output) == LENGTH or output[-3:] in ((1, 2, 2), (2, 0, 0)):
        yield output, total
        return
    for token, score in enumerate(normalise(scores_after(list(output)))):
        if score > -np.inf:
            yield from enumerate_outputs(normalise, (*output, token), total + score)


def as_tuples(tokens):
    return [tuple(token for token in row if token >= 0) for row in np.asarray(tokens).tolist()]


@pytest.mark.heavy
@pytest.mark.parametrize("loop", ["generate", "chain", "tree"])
def test_whole_sequences_have_the_processed_distribution(loop):
    model, run = toys.trigram(TABLE), jd.speculative_generate
    if loop == "generate":
        models, run = [model], jd.generate
    elif loop == "chain":
        models = [model, jd.ModelDrafter(model)]
    else:
        models = [
            toys.TreeTrigram(jnp.asarray(TABLE)),
            jd.MedusaDrafter(toys.random_heads(9, 3), TREE),
        ]
    options = {"max_new_tokens": LENGTH, "processors": PROCESSORS, "filtered_logprobs": True}
    output = run(KEY, *models, np.tile(PROMPT, (20_000, 1)), **options)
    expected = dict(enumerate_outputs(log_softmax))
    numbers, drawn = {tokens: i for i, tokens in enumerate(expected)}, as_tuples(output.tokens)
    assert filters.fit([numbers[tokens] for tokens in drawn], np.exp([*expected.values()])) > 1e-4
    np.testing.assert_allclose(output.logprobs.sum(1), [expected[t] for t in drawn], atol=1e-4)
    stopped = [tokens[-3:] in ((1, 2, 2), (2, 0, 0)) for tokens in drawn]
    np.testing.assert_array_equal(output.finish_reason == jd.FinishReason.STOP.value, stopped)
    assert loop == "generate" or output.accepted[:, 1].any()


def test_a_search_wide_enough_finds_every_sequence_with_its_score():
    expected = dict(enumerate_outputs(lambda scores: scores))
    given = toys.trigram(TABLE), [PROMPT], jd.BeamParams(length_penalty=0)
    beams = jd.beam_search(*given, num_beams=243, max_new_tokens=LENGTH, processors=PROCESSORS)
    found = dict(zip(as_tuples(beams.tokens[0]), beams.scores[0].tolist(), strict=True))
    assert found == pytest.approx(expected | {(): -np.inf}, abs=1e-4)


def test_counted_penalties_and_bitmasks_in_the_step_form():
    model, greedy = toys.trigram(TABLE), jd.SamplingParams(temperature=0)
    options = {"max_new_tokens": 12, "processors": [jd.Penalties(frequency=0.7)]}
    state, _ = jd.generate_init(KEY, model, [PROMPT], greedy, bitmask=[0b110], **options)
    output = []
    for step in range(12):
        row = oracle.penalties(TABLE[*(PROMPT + output)[-2:]], PROMPT, output, frequency=0.7)
        output.append(int(np.where(np.arange(3) == step % 3, -np.inf, row).argmax()))
        state, _ = jd.generate_step(model, state, bitmask=[0b111 ^ 1 << (step + 1) % 3])
    assert state.output.tokens[0].tolist() == output


def test_a_rows_tokens_do_not_depend_on_whether_others_found_drafts():
    model, keys = (
        toys.trigram(toys.random_table(12, spread=0.3)),
        jax.random.split(jax.random.key(0), 2),
    )
    first, second = (
        jd.speculative_generate(keys, model, jd.PromptLookup(), [[0], other], max_new_tokens=9)
        for other in (list(range(12)), [5] * 12)
    )
    np.testing.assert_array_equal(first.tokens[0], second.tokens[0])
