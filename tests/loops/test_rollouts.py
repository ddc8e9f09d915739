"""What a trainer needs: several samples, their alternatives and kept sets, and their scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import decoders, eagles, oracle, toys
from tests.decoders import KEY

TABLE, PROMPTS = toys.random_table(40), [[1, 2, 3], [4]]
SETTING = {"temperature": 0.8, "top_p": 0.6}
PARAMS, ALL = jd.SamplingParams(**SETTING), {"top_n": 3, "max_kept": 4, "kept_bitmask": True}


def unpack(words, vocab):
    return (
        np.unpackbits(np.asarray(words).view(np.uint8), axis=-1, bitorder="little")[..., :vocab] > 0
    )


@pytest.mark.parametrize("loop", ["generate", "chain", "tree"])
def test_each_place_reports_what_it_was_drawn_from(loop):
    options = {"max_new_tokens": 7, "budget": [7, 4], "num_samples": 2, **ALL}
    options |= {"processors": [jd.LogitBias({0: 2.0})], "filtered_logprobs": loop != "tree"}
    if loop == "generate":
        output = jd.generate(KEY, toys.trigram(TABLE), PROMPTS, PARAMS, **options)
    else:
        build, tree = (
            (toys.trigram, None)
            if loop == "chain"
            else (toys.TreeTrigram, jd.Tree.from_choices([[0], [1], [0, 0]]))
        )
        model = build(jnp.asarray(TABLE))
        output = jd.speculative_generate(
            KEY, model, jd.ModelDrafter(model, tree), PROMPTS, PARAMS, **options
        )
        assert output.accepted.shape[:2] == (2, 2) and output.accepted.any()
    output = jax.device_get(output)
    assert (
        output.lengths.tolist() == [[7, 7], [4, 4]]
        and (output.tokens[:, 0] != output.tokens[:, 1]).any()
    )
    assert output.overflow.any() and not output.overflow[0].all()
    for row, sample, place in np.ndindex(output.tokens.shape):
        at = row, sample, place
        if place >= output.lengths[row, sample]:
            assert (output.kept[at] == -1).all() and (output.top_tokens[at] == -1).all()
            assert not output.kept_bitmask[at].any() and not output.overflow[at]
            continue
        raw = oracle.float64(
            TABLE[tuple([0, *PROMPTS[row], *output.tokens[row, sample, :place]][-2:])]
        )
        probs = oracle.probabilities(raw + 2 * (np.arange(40) == 0), **SETTING)
        np.testing.assert_array_equal(unpack(output.kept_bitmask[at], 40), probs > 0)
        best = np.argsort(-probs)
        listed = np.where(probs[best] > 0, best, -1)[:4].tolist()
        assert output.kept[at].tolist() == ([*listed[:3], -2] if output.overflow[at] else listed)
        assert output.overflow[at] == ((probs > 0).sum() > 4)
        probs = oracle.probabilities(raw) if loop == "tree" else probs
        best = np.argsort(-probs)[:3]
        assert output.top_tokens[at].tolist() == np.where(probs[best] > 0, best, -1).tolist()
        np.testing.assert_allclose(np.exp(output.top_values[at]), probs[best], atol=1e-5)


@pytest.mark.parametrize("name", ["lookup", "eagle"])
def test_samples_with_a_drafter_are_those_of_generate(tmp_path, pretend_costs, name):
    weights = decoders.weights()
    model = jd.from_decoder(eagles.tapped, weights, head=decoders.head)
    drafter, drafts = jd.PromptLookup(), "auto"
    if name == "eagle":
        width, vocab = decoders.WIDTH, decoders.VOCAB
        eagles.write(tmp_path, *eagles.checkpoint(width, 3 * width, vocab, range(vocab)))
        drafter, drafts = (
            jd.models.load_eagle(tmp_path, model, tree=4, embedding=weights["tokens"]),
            None,
        )
    pretend_costs(0.0)
    given, options = (
        (decoders.PROMPTS, jd.SamplingParams()),
        {"max_new_tokens": 12, "num_samples": 3},
    )
    output = jd.speculative_generate(KEY, model, drafter, *given, drafts=drafts, **options)
    np.testing.assert_array_equal(output.tokens, jd.generate(KEY, model, *given, **options).tokens)
    assert output.accepted.any()


def test_scores_are_the_samplers_and_kept_sets_outlast_an_update():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)
    options = {"max_new_tokens": 12, "eos": [3, 7], "num_samples": 8, "filtered_logprobs": True}
    output = jd.generate(KEY, model, PROMPTS, PARAMS, max_kept=50, kept_bitmask=True, **options)
    assert (output.lengths < 12).any()

    def scores(model, **sets):
        return jd.score(model, PROMPTS, output.tokens, PARAMS, **sets).logprobs

    ways = [{}, {"kept": output.kept}, {"kept_bitmask": output.kept_bitmask}]
    for sets in ways:
        np.testing.assert_allclose(scores(model, **sets), output.logprobs, atol=1e-4)
    gradients = jax.grad(lambda model: scores(model, **ways[2]).sum())(model)
    updated = jax.tree.map(
        lambda weight, gradient: weight - 0.01 * jnp.sign(gradient), model, gradients
    )
    filtered, listed, packed = (scores(updated, **sets) for sets in ways)
    assert np.isinf(filtered).any() and np.isfinite(packed).all()
    assert packed.sum() < output.logprobs.sum()
    np.testing.assert_allclose(listed, packed, atol=1e-5)


def test_a_list_that_overflowed_never_passes_for_a_whole_set():
    model, options = toys.trigram(TABLE), {"max_new_tokens": 7, "filtered_logprobs": True}
    output = jd.generate(KEY, model, PROMPTS, PARAMS, max_kept=4, **options)
    assert output.overflow.any() and not output.overflow.all()
    scored = jd.score(model, PROMPTS, output.tokens, PARAMS, kept=output.kept)
    np.testing.assert_allclose(scored.logprobs, output.logprobs, atol=1e-5)
    scored = jd.score(
        model, PROMPTS, output.tokens, jd.SamplingParams(temperature=0.8), kept=output.kept
    )
    expected = np.where(output.overflow, np.nan, output.logprobs)
    np.testing.assert_allclose(scored.logprobs, expected, atol=1e-5)


@pytest.mark.parametrize("config", [toys.TINY_LLAMA, toys.TINY_T5], ids=["llama", "t5"])
def test_scores_under_processors_are_the_samplers(config):
    model = jd.models.random_model(KEY, config | {"vocab_size": 9})
    processors = [jd.Penalties(repetition=[1.3, 2.0], presence=0.4), jd.NoRepeatNgram(3)]
    processors += [jd.Guidance(1.5, negative_prompts=[[5], [6, 7]])] * (not model.has_encoder)
    options = {"max_new_tokens": 12, "budget": [12, 9], "num_samples": 3, "filtered_logprobs": True}
    output = jd.generate(KEY, model, PROMPTS, PARAMS, processors=processors, **options)

    def total(model):
        scored = jd.score(model, PROMPTS, output.tokens, PARAMS, processors=processors)
        return scored.logprobs.sum(), scored.logprobs

    if model.has_encoder:
        np.testing.assert_allclose(total(model)[1], output.logprobs, atol=1e-4)
        return
    run = jax.jit(jax.value_and_grad(total, has_aux=True))
    (before, logprobs), gradients = run(model)
    np.testing.assert_allclose(logprobs, output.logprobs, atol=1e-4)
    (after, _), _ = run(jax.tree.map(lambda w, slope: w + 1e-6 * slope, model, gradients))
    slope = sum(np.square(each).sum() for each in jax.device_get(jax.tree.leaves(gradients)))
    assert after - before == pytest.approx(1e-6 * slope, rel=0.1)


def test_continuations_may_be_ragged_lists_of_lists():
    model, ragged = toys.trigram(TABLE), [[[5, 6, 7], jnp.array([8])], [[9, 1]]]
    padded = np.array([[[5, 6, 7], [8, -1, -1]], [[9, 1, -1], [-1, -1, -1]]], np.int32)
    found, expected = (jd.score(model, PROMPTS, each).logprobs for each in (ragged, padded))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("samples", [1, 2])
def test_gradients_are_those_of_a_full_pass(samples):
    """On a user's own architecture, with a hole and left padding among the continuations."""
    weights, continuations = decoders.weights(), np.array([[3, -1, 4, 5], [-1, -1, 6, 2]])
    continuations = np.stack([continuations, continuations[::-1]], axis=1)[:, :samples]

    def ours(weights):
        model = jd.from_decoder(decoders.scanned, weights, head=decoders.head)
        scored = jd.score(model, PROMPTS, continuations)
        return (scored.logprobs + 0.3 * scored.entropy).sum()

    def plain(weights):
        total = 0
        for index, sample in np.ndindex(2, samples):
            prompt, row = PROMPTS[index], continuations[index, sample]
            text = np.array([*prompt, *row[row >= 0]])
            logprobs = jax.nn.log_softmax(
                decoders.full_pass(weights)(text[None], np.arange(len(text))[None])
            )
            logprobs = logprobs[0, len(prompt) - 1 : -1]
            total += logprobs[np.arange(len(logprobs)), text[len(prompt) :]].sum()
            total -= 0.3 * (jnp.exp(logprobs) * logprobs).sum()
        return total

    def with_gradients(loss):
        return jax.jit(jax.value_and_grad(lambda floats: loss(weights | floats)))(trained)

    trained = {name: weights[name] for name in ("tokens", "places", "head")}
    found, expected = map(with_gradients, (ours, plain))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("build", [toys.trigram, toys.TreeTrigram])
def test_a_model_with_its_own_cache_is_scored_and_an_empty_prompt_spoils_no_other(build):
    prompts, continuations = jnp.array([[1, 2], [-1, -1]]), [[5, 6, 7], [5]]
    scored = jd.score(build(jnp.asarray(TABLE)), prompts, continuations)
    probs = np.apply_along_axis(
        oracle.probabilities, 1, oracle.float64(TABLE[[1, 2, 5], [2, 5, 6]])
    )
    np.testing.assert_allclose(scored.logprobs[0], np.log(probs[range(3), [5, 6, 7]]), atol=1e-5)
    np.testing.assert_allclose(scored.entropy[0], -(probs * np.log(probs)).sum(1), atol=1e-5)
    np.testing.assert_array_equal(scored.logprobs[1], [np.nan, 0, 0])
    gradient = jax.grad(lambda table: jd.score(build(table), prompts[:1], [[5]]).logprobs.sum())
    np.testing.assert_allclose(
        gradient(jnp.asarray(TABLE))[1, 2], np.eye(40)[5] - probs[0], atol=1e-5
    )


def test_bad_arguments_are_named():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)
    for continuations, message in [
        ([[1]], "1 rows for 2 prompts"),
        ([1, 2], "continuations must be"),
        ([[1] * 63] * 2, "continuations of 63"),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.score(model, PROMPTS, continuations)
    for option in ({"top_n": 51}, {"max_kept": 0}):
        with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
            jd.generate(KEY, model, PROMPTS, max_new_tokens=2, **option)
