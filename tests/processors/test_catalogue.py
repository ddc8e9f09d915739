"""A catalogue, against enumeration of its items."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import jaxdecode as jd
from tests import toys
from tests.marks import slow

KEY, VOCAB, EOS, PROMPT = jax.random.key(0), 6, 5, [1, 2]
TABLE = toys.random_table(VOCAB, spread=0.7)
MODEL = toys.trigram(TABLE)
NESTED = [[0, 1], [0, 1, 2], [3], [4, 4, 0, 1], [0, 2], [3, 3], [0, 1, 2, 3], [2, 0, 0]]
FLAT = [[0, 1, 2], [3], [4, 4, 0, 1], [0, 2], [0, 1, 3], [2, 0, 0]]  # None starts another.
CASES = {"with an EOS": (NESTED, [EOS]), "without": (FLAT, [])}


def logprob(tokens, allowed=lambda before: range(VOCAB)):
    text, total = [*PROMPT], 0.0
    for place, token in enumerate(tokens):
        among = sorted(allowed(tokens[:place]))
        total += log_softmax(np.float64(TABLE[text[-2], text[-1], among]))[among.index(token)]
        text.append(token)
    return total


def sampled_probabilities(outputs):
    def allowed(before):
        return {each[len(before)] for each in outputs if each[: len(before)] == before}

    return np.exp([logprob(each, allowed) for each in outputs])


@pytest.mark.parametrize(
    ("count", "length", "vocab"), [slow(1, 1, 3), (300, 11, 3), (9000, 2, 5000)]
)
def test_the_mask_and_the_index_are_those_of_a_set(count, length, vocab):
    rng = np.random.default_rng(0)
    items = [rng.integers(vocab, size=rng.integers(length) + 1).tolist() for _ in range(count)]
    others = [rng.integers(vocab, size=rng.integers(length + 2)).tolist() for _ in range(20)]
    outputs = [[], *others, *(each[: rng.integers(len(each)) + 1] for each in items[:40])]
    padded = np.array([each + [-1] * (length + 2 - len(each)) for each in outputs])
    history = jd.history_init([[0]] * len(outputs), length + 2).append(padded)
    catalogue, logits = jd.Catalogue(items, eos=vocab), jnp.zeros((len(outputs), vocab + 1))
    found = np.asarray(jd.process(logits, [catalogue], history)) == 0
    drawn = np.asarray(jd.sample(KEY, logits, processors=[catalogue], history=history))
    indices = catalogue.index(np.where((padded < 0).cumsum(1) == 1, vocab, padded))
    for output, allowed, token, index in zip(outputs, found, drawn, indices.tolist(), strict=True):
        following = {[*x, vocab][len(output)] for x in items if x[: len(output)] == output}
        assert set(np.flatnonzero(allowed)) == following and token in (following or {-1})
        assert index == (items.index(output) if output in items else -1)
    assert catalogue.index([*items[0], vocab + 1]) == -1


@pytest.mark.parametrize("name", CASES)
def test_more_beams_than_items_find_every_item_with_the_models_own_score(name):
    items, eos = CASES[name]
    catalogue, params = jd.Catalogue(items), jd.BeamParams(eos=eos, length_penalty=0)
    beams = jd.beam_search(
        MODEL, [PROMPT], params, num_beams=10, max_new_tokens=6, processors=[catalogue]
    )
    scores, empty = np.array([logprob(each + eos) for each in items]), 10 - len(items)
    assert catalogue.index(beams.tokens[0]).tolist() == [*np.argsort(-scores), *[-1] * empty]
    np.testing.assert_allclose(beams.scores[0, :-empty], np.sort(scores)[::-1], rtol=1e-5)
    reason = jd.FinishReason.EOS if eos else jd.FinishReason.STOP
    assert beams.finish_reason[0].tolist() == [reason] * len(items) + [3] * empty


@pytest.mark.parametrize(
    ("name", "drafts"), [("with an EOS", False), ("without", True), slow("with an EOS", True)]
)
def test_draws_have_the_masked_distribution_and_score_agrees(name, drafts):
    items, eos = CASES[name]
    catalogue, outputs = jd.Catalogue(items), [each + eos for each in items]
    options = {"max_new_tokens": 6, "processors": [catalogue], "eos": eos, "num_samples": 20_000}
    if drafts:
        drafter = jd.ModelDrafter(toys.trigram(toys.random_table(VOCAB, seed=1)))
        output = jd.speculative_generate(KEY, MODEL, drafter, [PROMPT], drafts=2, **options)
    else:
        output = jd.generate(KEY, MODEL, [PROMPT], **options)
    indices, expected = (
        np.asarray(catalogue.index(output.tokens[0])),
        sampled_probabilities(outputs),
    )
    assert (np.array([*map(len, outputs)])[indices] == output.lengths[0]).all()
    assert (indices >= 0).all()
    counts = np.bincount(indices, minlength=len(items))
    assert np.abs(counts / 20_000 - expected).max() < 0.012
    scored = jd.score(MODEL, [PROMPT], [outputs], processors=[jd.Catalogue(items, eos=eos)])
    np.testing.assert_allclose(np.exp(scored.logprobs.sum(2)[0]), expected, rtol=1e-4)


@pytest.fixture
def on_cpu():
    """The guard would refuse to move a catalogue from a GPU to a mesh of CPUs."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize("is_sharded", [False, True])
def test_items_that_end_leave_room_for_longer_ones(is_sharded, request):
    if is_sharded:
        request.getfixturevalue("on_cpu")
    catalogue = jd.Catalogue([[0], [1], [2], [3], [4, 0], [5, 0]])
    logprobs = np.log([0.25, 0.22, 0.2, 0.18, 0.05, 0.1], dtype=np.float32)
    logits = jnp.tile(logprobs, (2, 2, 1))
    if is_sharded:
        mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
        logits = jax.device_put(logits, jax.NamedSharding(mesh, jax.P("data", None, "model")))
    options = {"processors": [catalogue], "history": jd.history_init([[0]] * 2, 3)}
    _, info = jd.beam_step(jd.beam_init(2, 2, 3), logits, **options)
    assert info.tokens.tolist() == [[5, 4]] * 2
    np.testing.assert_allclose(info.logprobs, [logprobs[[5, 4]]] * 2, rtol=1e-5)


def test_other_items_of_the_same_sizes_do_not_recompile():
    first, second = jd.Catalogue(FLAT), jd.Catalogue([[i, 0, 0, 0] for i in range(5)])
    assert jax.eval_shape(lambda: first) == jax.eval_shape(lambda: second)


def test_requests_of_an_llm_have_catalogues_and_eos_ids_of_their_own():
    first, second = jd.Catalogue(NESTED), jd.Catalogue([[1, 1, 1, 1]] * 8)
    requests = [jd.Request(PROMPT, processors=[x], eos=EOS) for x in (first, second, first)]
    requests.append(jd.Request(PROMPT, processors=[second], eos=0))
    answers = jd.LLM(MODEL).generate(KEY, requests, max_new_tokens=6)
    assert all(answers[i].tokens[:-1] in NESTED for i in (0, 2))
    assert [answers[i].tokens for i in (1, 3)] == [[1, 1, 1, 1, EOS], [1, 1, 1, 1, 0]]


def test_answers_past_the_last_item_say_why_and_index_takes_them_all():
    catalogue = jd.Catalogue(FLAT[:2])
    options = {"num_beams": 3, "num_samples": 3, "max_new_tokens": 4, "processors": [catalogue]}
    [answers] = jd.LLM(MODEL).generate(KEY, [PROMPT], **options)
    assert sorted(catalogue.index([each.tokens for each in answers]).tolist()) == [-1, 0, 1]
    assert "found only 2" in answers[2].error and catalogue.index(answers[2].tokens) == -1


def test_slots_share_one_copy():
    catalogue, sizes = jd.Catalogue(FLAT), {"max_prompt_length": 2, "max_new_tokens": 5}
    slots = jd.slots_init(MODEL, num_slots=3, processors=[catalogue], **sizes)
    assert slots._state._request.processors[0]._trie.tokens.shape[0] == 1
    with pytest.raises(ValueError, match="share one Catalogue"):
        jd.slots_admit(KEY, MODEL, slots, 1, PROMPT, processors=[catalogue])
    slots, _ = jd.slots_admit(KEY, MODEL, slots, 1, PROMPT)
    slots, output = jd.slots_release(jd.slots_step(MODEL, slots, steps=4)[0], 1)
    assert output.tokens[: output.lengths].tolist() in FLAT


def test_a_sharded_batch_and_vocabulary(on_cpu):
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
    logits, catalogue = jax.random.normal(KEY, (2, VOCAB)), jd.Catalogue(NESTED, eos=EOS)
    history = jd.history_init([[0]] * 2, 3).append([[0, 1], [3, -1]])
    sharded = jax.device_put(logits, jax.NamedSharding(mesh, jax.P("data", "model")))
    np.testing.assert_array_equal(*(jd.process(x, [catalogue], history) for x in (logits, sharded)))


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([], "at least one item"),
        ([[1], []], r"sequences\[1\]"),
        ([[1, -1, 2]], r"sequences\[0\]"),
        ([[2**40]], r"sequences\[0\]"),
        (["red", "blue"], "tokenizer.encode"),
        ([1, 2], "list of token lists"),
        (np.ones((2, 2)), "float64"),
    ],
)
def test_bad_items_are_named(sequences, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.Catalogue(sequences)


def test_an_item_that_could_never_come_is_an_error():
    with pytest.raises(ValueError, match="start of another"):
        jd.generate(KEY, MODEL, [PROMPT], max_new_tokens=5, processors=[jd.Catalogue(NESTED)])
    with pytest.raises(ValueError, match="EOS 4 stands inside"):
        jd.generate(KEY, MODEL, [PROMPT], max_new_tokens=5, processors=[jd.Catalogue(FLAT)], eos=4)
    with pytest.raises(ValueError, match="EOS 31 stands inside"):
        jd.Catalogue([[7, 31, 2]], eos=[2, 31])
    history, is_cut = jd.history_init([[0]], 1), jd.Catalogue(FLAT, eos=jnp.array([EOS, 4]))
    assert not np.isnan(
        jd.process(jnp.zeros((1, VOCAB)), [jd.Catalogue(FLAT, eos=3)], history)
    ).any()
    for catalogue in (jd.Catalogue(NESTED), jd.Catalogue([[1], [VOCAB]]), is_cut):
        assert np.isnan(jd.process(jnp.zeros((1, VOCAB)), [catalogue], history)).all()
        drawn = jd.sample(KEY, jnp.zeros((1, VOCAB)), processors=[catalogue], history=history)
        assert drawn.tolist() == [-1]
