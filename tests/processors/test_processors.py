import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import oracle as filters
from tests import references, rows
from tests.processors import oracle

KEY = jax.random.key(0)
PROMPTS, OUTPUTS, LOGITS, NEGATIVE = references.processor_inputs()
WORDS = [[3], [1, 2], [0, 0, 1], [2, 1, 4]]
PROCESSORS = {
    "bias": jd.LogitBias({tuple(word): len(word) - 2.5 for word in WORDS}),
    "repetition": jd.Penalties(repetition=1.3),
    "min_length": jd.MinLength(6, [2, 5]),
    "banned": jd.BannedWords(WORDS),
    "ngram": jd.NoRepeatNgram([1, 2, 3, 4] * 3),
    "guidance": jd.Guidance(1.7, negative_logits=NEGATIVE),
}


def history_of(prompts, outputs, **options):
    width = max(map(len, outputs))
    padded = [row + [-1] * (width - len(row)) for row in outputs]
    return jd.history_init(prompts, width + 2, **options).append(padded)


HISTORY = history_of(PROMPTS, OUTPUTS)


@pytest.mark.parametrize("names", [*PROCESSORS, "guidance bias repetition ngram banned min_length"])
@pytest.mark.default_emitters
def test_processors_equal_transformers_in_whatever_order_they_are_given(names):
    found = jd.process(LOGITS, [PROCESSORS[name] for name in names.split()[::-1]], HISTORY)
    np.testing.assert_allclose(found, references.load("processors")[names], atol=1e-5)


@pytest.mark.default_emitters
def test_penalties_and_dry_equal_their_definitions_with_settings_per_request():
    rng = np.random.default_rng(0)
    outputs = [[0, 1] * 40, *OUTPUTS[1:]]  # The first repeats past DRY's longest match.
    strengths = {name: rng.uniform(0.5, 2, 12) for name in ("repetition", "presence", "frequency")}
    dry = {"multiplier": rng.uniform(0, 2, 12), "base": rng.uniform(1, 1.2, 12)}
    dry |= {"allowed_length": rng.integers(1, 4, 12), "breakers": [[], [2], [1, 7]] * 4}
    found = jd.process(
        LOGITS, [jd.DRY(**dry), jd.Penalties(**strengths)], history_of(PROMPTS, outputs)
    )
    for i, (prompt, output) in enumerate(zip(PROMPTS, outputs, strict=True)):
        row = oracle.penalties(LOGITS[i], prompt, output, **{n: v[i] for n, v in strengths.items()})
        row = oracle.dry(row, prompt + output, **{n: v[i] for n, v in dry.items()})
        np.testing.assert_allclose(found[i], row, rtol=1e-4, atol=1e-5)


def test_lists_per_request_bad_settings_and_a_users_own_processor():
    def favour_the_last(amount, logits, history):
        return logits.at[jnp.arange(len(logits)), history.last(1)[:, 0]].add(amount)

    processors = [
        jax.tree_util.Partial(favour_the_last, jnp.float32(1)),
        jd.LogitBias([{0: 2, 1: -np.inf}, {}, {}]),
        jd.BannedWords([[], [[0], [1, 2]], []]),
        jd.Penalties(repetition=jnp.array([2.0, 1.0, -1.0])),
    ]
    found = jd.process(jnp.zeros((3, 3)), processors, jd.history_init([[0], [1], [2]], 0))
    np.testing.assert_array_equal(found, [[2, -np.inf, 0], [-np.inf, 1, -np.inf], [np.nan] * 3])


def test_each_beam_and_each_draft_sees_its_own_history():
    history = jd.history_init([[7], [8, 9]], 1)
    beams = history.reorder([[0, 0]] * 2).append([[1, 2], [3, 4]]).reorder([[1, 1], [1, 0]])
    assert beams.last(2).tolist() == [[[7, 2], [7, 2]], [[9, 4], [9, 3]]]
    assert history.branch([[1, 2], [3, -1]]).last(2)[:, :, 1].tolist() == [[7, 1, 2], [9, 3, 3]]
    tree = jd.Tree.from_choices([[0], [1], [1, 0]])
    nodes = history.branch([[0, 1, 2, 3]] * 2, tree).last(3)[0]
    assert nodes.tolist() == [[-1, -1, 7], [-1, 7, 1], [-1, 7, 2], [7, 2, 3]]


@pytest.mark.parametrize(("vocab", "dtype"), [(1001, jnp.bfloat16), (256, jnp.float32)])
@pytest.mark.triton
def test_a_draw_applies_biases_penalties_and_a_bitmask_as_it_reads(backend, vocab, dtype):
    check_edits(backend, vocab, dtype, 6)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("vocab", [50257, 131072])
def test_that_on_a_real_vocabulary(compiled, vocab, dtype):
    check_edits(compiled, vocab, dtype, 300)


def check_edits(backend, vocab, dtype, count):
    rng, kinds = np.random.default_rng(0), (["peaked", "wide", "tied"] * count)[:count]
    logits = rows.make(kinds, vocab, dtype)
    likely = np.argsort(-filters.float64(logits))[:, :12]
    prompts, outputs = (rng.permuted(np.tile(likely, 2), axis=1)[:, :n].tolist() for n in (4, 9))
    allowed = rng.random((count, vocab - 70)) < 0.6  # The mask is short, which forbids the rest.
    allowed[0] = False
    settings = [{"temperature": 0.0, "top_k": 0, "top_p": 1.0}] * 3
    settings += rows.random_settings(count - 3, names=("temperature", "top_k", "top_p"))
    strengths = {"repetition": rng.uniform(1, 2, count), "presence": 0.5, "frequency": 0.75}
    # Neighbours share a run of the kernels' table. The last key falls on a token a second time.
    biases = [
        {(a,): -np.inf, (b,): -1.5, (c,): 2.25, (c ^ 1,): 16, (out[-1], c): 0.5}
        for (a, b, c), out in zip(likely[:, [0, 1, 5]].tolist(), outputs, strict=True)
    ]
    processors = [jd.Penalties(**strengths), jd.LogitBias(biases)]
    options = {"processors": processors, "bitmask": oracle.pack(allowed)}
    history = history_of(prompts, outputs, vocab_size=vocab)
    drawn = backend.sample(KEY, logits, rows.stack(settings), history=history, **options)
    expected = np.full((count, vocab), -np.inf, np.float32)
    for i, row in enumerate(filters.float64(logits)):
        for key, bias in biases[i].items():
            row[np.ravel(key)[-1]] += bias
        row = oracle.penalties(row, prompts[i], outputs[i], strengths["repetition"][i], 0.5, 0.75)
        expected[i, : vocab - 70] = np.where(allowed[i], row[: vocab - 70], -np.inf)
    assert drawn[0] == -1
    np.testing.assert_array_equal(
        drawn, jd.sample(KEY, expected, rows.stack(settings), implementation="xla")
    )


@pytest.mark.parametrize(("bitmask", "repeats"), [(None, 1), ([-1, -3], 20)])
def test_a_draw_turns_bans_into_a_bitmask(bitmask, repeats):
    """Tokens are banned twice over, at a word's sign bit, and past the vocabulary's end."""
    vocab, prompts = 70, [[5, 31, 5, 31, 5], [4, 4, 63], [1], [2]]
    bans = [
        jd.BannedWords([[0], [0], [63, 69], [64], [99]] * repeats),
        jd.MinLength(1, eos=[32, 0]),
    ]
    bans.append(jd.NoRepeatNgram(jnp.array([2, 1, 0, -1])))
    banned = [{31}, {4, 63, 69}, set()]
    # The logits' second axis has a row that favours each token, so each ban gets its turn.
    logits = np.tile(np.eye(vocab, dtype="f4"), (4, 1, 1))
    history, greedy = jd.history_init(prompts, 1), jd.SamplingParams(temperature=0)
    drawn = jd.sample(
        KEY,
        logits,
        greedy,
        processors=bans,
        history=history,
        bitmask=None if bitmask is None else [bitmask] * 4,
    )
    shared = {0, 32, 64} | ({33, *range(64, vocab)} if bitmask else set())
    for row, own in zip(drawn, banned, strict=False):
        assert set(np.flatnonzero(np.asarray(row) != np.arange(vocab))) == own | shared
    assert (drawn[3] == -1).all()


def test_a_bitmask_under_vmap_with_rows_and_with_logprobs(compiled):
    logits, masks = jnp.log(jnp.array([[0.5, 0.25, 0.25]])), jnp.array([[[0b010]], [[0b100]]])
    assert jax.vmap(lambda mask: compiled.sample(KEY, logits, bitmask=mask))(masks).tolist() == [
        [1],
        [2],
    ]
    assert compiled.sample(KEY, logits, rows=[0, 0], bitmask=np.uint32([2**31 + 4])).tolist() == [
        2,
        2,
    ]
    drawn = compiled.sample_with_logprobs(KEY, logits, bitmask=[0b110])
    np.testing.assert_allclose(np.exp([drawn.logprob, drawn.raw_logprob]), [[0.5], [0.25]], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jd.process(LOGITS, [jd.Penalties()]), "Penalties needs history"),
        (lambda: jd.process(LOGITS, jd.Penalties(), HISTORY), "must be a list"),
        (lambda: jd.process(LOGITS, [lambda logits, _: logits], HISTORY), "Partial"),
        (lambda: jd.process(LOGITS, [jd.NoRepeatNgram([1, 2])], HISTORY), "2 values of size"),
        (lambda: jd.process(LOGITS[:3], [jd.Penalties()], HISTORY), "history has shape"),
        (lambda: jd.process(LOGITS, [jd.Guidance(2.0)]), "needs negative_logits"),
        (lambda: jd.process(LOGITS, bitmask=LOGITS > 0), "bitmask must be int32"),
        (lambda: jd.Penalties(repetition=0), "repetition must be"),
        (lambda: jd.LogitBias({1: np.nan}), "biases must be finite"),
        (lambda: jd.BannedWords([1, 2]), "list of token lists"),
        (lambda: jd.StopSequences([[1], 2]), "mixes numbers and lists"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
