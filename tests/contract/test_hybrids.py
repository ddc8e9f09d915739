"""A model with recurrent layers gives, under every method, what rerunning it on the text gives."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode._core.memory import size_in_bytes
from jaxdecode.llm import scheduler
from tests import decoders, hybrids, toys
from tests.beam import oracle
from tests.marks import slow

KEY, GREEDY, NEW, LONGEST = jax.random.key(0), jd.SamplingParams(temperature=0), 12, 320
WEIGHTS = hybrids.weights()
MODEL = jd.from_decoder(hybrids.apply, WEIGHTS, head=hybrids.head)
NEARLY = jax.tree.map(lambda a, b: a + 0.03 * b, WEIGHTS, hybrids.weights(1))
SMALL = jd.from_decoder(hybrids.apply, NEARLY, head=hybrids.head)
TEXT = np.random.default_rng(0).integers(hybrids.VOCAB, size=LONGEST).tolist()
# The window's ring holds 128 tokens. One prompt is past that, and one answer wraps round it.
PROMPTS = [TEXT[:150], TEXT[150:272], TEXT[:1]]
TREE = jd.Tree.from_choices([[0], [1], [0, 0], [1, 0], [0, 1], [0, 0, 0], [0, 0, 0, 0]])
WIDE = jd.Tree.from_choices([[rank] for rank in range(hybrids.VOCAB)] + [[0, 0], [1, 0]])
_forward = jax.jit(hybrids.forward)


def rerun(text):
    """Log-probabilities after each token."""
    padded = np.array([[*text, *[0] * (LONGEST - len(text))]], np.int32)
    logits = np.asarray(_forward(WEIGHTS, padded), np.float64)[0, : len(text)]
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def assert_greedy(prompt, tokens, logprobs):
    expected = rerun(prompt + list(tokens))[len(prompt) - 1 : -1]
    assert list(tokens) == expected.argmax(1).tolist()
    np.testing.assert_allclose(logprobs, expected.max(1), atol=2e-4)


@pytest.mark.parametrize(
    "drafter",
    [
        None,
        jd.ModelDrafter(SMALL),
        slow(jd.ModelDrafter(SMALL, TREE)),
        slow(jd.PromptLookup()),
        jd.MedusaDrafter(toys.random_heads(hybrids.WIDTH, hybrids.VOCAB), WIDE),
    ],
    ids=["plain", "chain", "sampled tree", "lookup", "Medusa"],
)
def test_greedy(drafter):
    run = functools.partial(jd.speculative_generate, drafter=drafter) if drafter else jd.generate
    output = run(KEY, MODEL, prompts=PROMPTS, params=GREEDY, max_new_tokens=NEW)
    for row, prompt in enumerate(PROMPTS):
        assert_greedy(prompt, output.tokens[row].tolist(), output.logprobs[row])
    if drafter:
        assert 0 < output.accepted.sum() < output.drafted.sum()


def test_a_draft_model_forgets_rejected_drafts():
    """A wrong state would show only in how many of its drafts are accepted."""
    drafter, options = jd.ModelDrafter(SMALL), {"max_new_tokens": NEW, "drafts": 3}
    rereading = jd.ModelDrafter(jd.from_forward(hybrids.forward, NEARLY, max_length=LONGEST))
    prompts = [TEXT[i : i + 4] for i in range(16)]
    found, expected = (
        jd.speculative_generate(KEY, MODEL, each, prompts, GREEDY, **options)
        for each in (drafter, rereading)
    )
    assert found.accepted.tolist() == expected.accepted.tolist()
    assert found.accepted.sum() < found.drafted.sum()


@pytest.mark.parametrize(("prompts", "count"), [(PROMPTS[:1], 132), slow(PROMPTS, NEW)])
def test_beams(prompts, count):
    beams = jd.beam_search(MODEL, prompts, num_beams=3, max_new_tokens=count)
    for row, prompt in enumerate(prompts):
        oracle.assert_beams(beams, row, oracle.search(lambda s: rerun([*prompt, *s])[-1], 3, count))  # noqa: B023


def test_slots_resume_a_conversation_even_if_a_stop_sequence_cut_its_drafts_short():
    prompt = TEXT[:6]
    whole = prompt[:]
    for _ in range(3):
        whole.append(int(rerun(whole)[-1].argmax()))
    stop, drafter = jd.StopSequences([whole[6:]]), jd.ModelDrafter(MODEL)
    sizes = {"num_slots": 2, "max_prompt_length": 48, "max_new_tokens": NEW}
    slots, text = jd.slots_init(MODEL, GREEDY, drafter=drafter, processors=[stop], **sizes), []
    for turn, more in enumerate([prompt, [1, 2], [3]]):
        slots, _ = jd.slots_admit(KEY, MODEL, slots, 1, more, drafter=drafter, resume=turn > 0)
        while not slots.finished[1]:
            slots, _ = jd.slots_step(MODEL, slots, drafter=drafter)
        slots, output = jd.slots_release(slots, 1)
        tokens = output.tokens[: output.lengths].tolist()
        assert_greedy(text + more, tokens, output.logprobs[: len(tokens)])
        assert turn or len(tokens) == 3
        text += more + tokens


@pytest.mark.parametrize("samples", [slow(1), 2])
def test_score_and_its_gradient(samples):
    prompts = np.array([TEXT[:140], TEXT[:70] + [-1] * 70], np.int32)
    answers = np.reshape(TEXT[: 2 * samples * 66], (2, samples, 66)).astype(np.int32)

    def ours(w):
        model = jd.from_decoder(hybrids.apply, w, head=hybrids.head)
        return jd.score(model, prompts, answers).logprobs.mean()

    def plain(w):
        texts = np.zeros((2, samples, 206), np.int32)
        is_answer = np.zeros(texts.shape, bool)
        for row, length in enumerate([140, 70]):
            texts[row, :, :length], is_answer[row, :, length : length + 66] = TEXT[:length], True
        texts[is_answer] = answers.ravel()
        texts, is_answer = texts.reshape(-1, 206), is_answer.reshape(-1, 206)
        logprobs = jax.nn.log_softmax(hybrids.forward(w, texts)[:, :-1])
        return jnp.take_along_axis(logprobs, texts[:, 1:, None], 2)[is_answer[:, 1:]].mean()

    found, expected = (jax.jit(jax.value_and_grad(each))(WEIGHTS) for each in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-4), found, expected)


def test_sampled_trees_keep_the_distribution():
    params, draws = jd.SamplingParams(top_k=3), 3000
    drafter = jd.ModelDrafter(SMALL, TREE)
    output = jd.speculative_generate(
        KEY, MODEL, drafter, [TEXT[:4]], params, max_new_tokens=4, num_samples=draws
    )
    assert 0 < output.accepted.sum() < output.drafted.sum()
    decoders.assert_top_3_sequences(output.tokens[0], lambda x: rerun(x)[-1], TEXT[:4], 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"drafter": jd.PromptLookup()}),
    ],
)
def test_llm_in_a_cache_that_is_too_small(options, monkeypatch):
    pauses, release = [], scheduler.Scheduler._release_pages
    monkeypatch.setattr(
        scheduler.Scheduler,
        "_release_pages",
        lambda self, row: (pauses.append(not row.is_done), release(self, row)),
    )
    rng, llm, cached = np.random.default_rng(0), jd.LLM(MODEL, cache_tokens=208, **options), 0
    for _ in range(3):
        starts = itertools.product([0, 100], [1, 16, 32, 40, 70], range(3))
        prompts = [TEXT[i : i + n] + rng.integers(3, size=k * 9).tolist() for i, n, k in starts]
        prompts = [prompts[i] for i in rng.permutation(len(prompts))]
        budgets = rng.integers(1, 60, len(prompts)).tolist()
        answers = llm.generate(KEY, prompts, GREEDY, max_new_tokens=budgets)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert_greedy(prompt, answer.tokens, answer.logprobs)
        cached += sum(answer.cached_tokens for answer in answers)
    assert any(pauses) and cached > 300
    first, second = llm.generate(KEY, [TEXT[200:250]], GREEDY, max_new_tokens=3, num_samples=2)[0]
    assert (first.cached_tokens, second.cached_tokens, first.tokens) == (0, 48, second.tokens)


@pytest.mark.slow
def test_llm_runs_beams_and_a_model_with_no_attention():
    def apply(w, tokens, positions, attention):
        x = w["tokens"][tokens]
        return x + attention.previous(x, 20).sum(2)

    model = jd.from_decoder(apply, WEIGHTS, head=hybrids.head)
    prompts = [TEXT[:50], TEXT[:40], TEXT[:3]]
    for each, beams in ((model, None), (MODEL, 3)):
        more = {"num_beams": beams} if beams else {"params": GREEDY}
        answers = jd.LLM(each).generate(KEY, prompts, max_new_tokens=NEW, **more)
        run = jd.beam_search if beams else functools.partial(jd.generate, KEY)
        expected = run(each, prompts, max_new_tokens=NEW, **more).tokens.reshape(3, -1, NEW)[:, 0]
        assert [answer.tokens for answer in answers] == expected.tolist()
        assert answers[1].cached_tokens == 32


@pytest.mark.slow
def test_under_the_callers_own_shard_map():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("data",)), jax.P("data")

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=rows, out_specs=rows)
    def run(keys, prompts):
        drafter = jd.ModelDrafter(SMALL, TREE)
        return jd.speculative_generate(keys, MODEL, drafter, prompts, GREEDY, max_new_tokens=NEW)

    output = jax.device_get(jax.jit(run)(jax.random.split(KEY), np.int32([TEXT[:5], TEXT[5:10]])))
    assert_greedy(TEXT[5:10], output.tokens[1].tolist(), output.logprobs[1])


def test_a_sliding_layer_holds_only_its_window():
    def sliding(w, tokens, positions, attention):
        x = w["tokens"][tokens][:, :, None]
        return attention(x, x, x, window=100)[:, :, 0]

    def cache_bytes(room):
        model = jd.from_decoder(sliding, WEIGHTS, head=hybrids.head)
        init = functools.partial(jd.generate_init, KEY, model, PROMPTS, max_new_tokens=room)
        return size_in_bytes(jax.eval_shape(init)[0].cache.layers)

    assert cache_bytes(100) == cache_bytes(10_000) == 3 * 192 * 2 * hybrids.WIDTH * 4


def test_the_public_drop_takes_back_only_the_last_chain():
    _, cache = MODEL.prefill(jnp.array([TEXT[:4]] * 2), 8)
    _, cache = MODEL.extend(jnp.array([TEXT[4:7]] * 2), cache)
    logits, cache = MODEL.decode(jnp.array([1, 1]), MODEL.drop(cache, jnp.array([2, 4])))
    np.testing.assert_allclose(jax.nn.log_softmax(logits[0]), rerun([*TEXT[:5], 1])[-1], atol=1e-4)
    assert np.isnan(logits[1]).all()
    with pytest.raises(ValueError, match="only tokens of the last `extend`"):
        MODEL.drop(cache, jnp.array([1, 1]))


def _closes_over_tokens(x, attention):
    return attention.scan(lambda state, token: (state, token + x.sum((0, 1))), 0.0, x)


def _attends_in_a_step(x, attention):
    return attention.scan(lambda s, y: (s, attention.previous(y[None, None], 1).ravel()), 0.0, x)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (_closes_over_tokens, "tokens meet in `jaxdecode_scan`"),
        (_attends_in_a_step, "in the step of attention.scan"),
        (lambda x, _: x.cumsum(1), "attention.previous, and for a recurrence attention.scan"),
        (lambda x, a: a.scan(lambda s, y: (s + y, y), 0.0, x), r"`initial` is float32\[\]"),
        (lambda x, a: a.scan(lambda s, y: (s, y), 0.0, x[0, 0]), r"lead with \[batch, new\]"),
        (lambda x, a: a.previous(x, 0), "n must"),
        (lambda x, a: a(*[x[:, :, None]] * 3, sinks=jnp.zeros(2)), "sinks must"),
        (lambda x, a: a.delta_rule(*[x[:, :, None]] * 3, x, x), "log_decay and beta"),
    ],
)
def test_refusals(layer, cause):
    with pytest.raises(ValueError, match=cause):
        model = jd.from_decoder(lambda w, tokens, _, a: layer(w[tokens], a), WEIGHTS["tokens"])
        jd.generate(KEY, model, [[1]], max_new_tokens=2)
