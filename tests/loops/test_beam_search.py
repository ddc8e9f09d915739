import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy.special import log_softmax

import jaxdecode as jd
from tests import toys
from tests.beam import oracle

KEY = jax.random.key(0)


@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_a_wide_enough_beam_is_exhaustive_search(compiled, penalty):
    table, prompt = toys.random_table(3), [2, 1]
    logprobs, everything = log_softmax(table.astype(np.float64), -1), []
    for length in range(1, 5):
        for tokens in itertools.product(range(3), repeat=length):
            if 0 not in tokens[:-1] and (tokens[-1] == 0 or length == 4):
                history = [*prompt, *tokens]
                total = logprobs[history[:-2], history[1:-1], tokens].sum()
                everything.append((total / length**penalty, list(tokens)))
    params = jd.BeamParams(eos=0, length_penalty=penalty, early_stopping="never")
    beams = compiled.beam_search(
        toys.trigram(table), [prompt], params, num_beams=40, max_new_tokens=4
    )
    oracle.assert_beams(beams, 0, sorted(everything, reverse=True))


@pytest.mark.parametrize("config", [toys.TINY_LLAMA, toys.TINY_T5], ids=["llama", "t5"])
def test_width_one_with_early_stopping_is_greedy(config):
    model, prompts = jd.models.random_model(KEY, config), [[1, 2, 3], [4], [9, 9], [30, 7]]
    eos, greedy = list(range(0, 50, 7)), jd.SamplingParams(temperature=0)
    expected = jd.generate(KEY, model, prompts, greedy, max_new_tokens=12, eos=eos)
    params = jd.BeamParams(eos=eos, early_stopping=True)
    beams = jd.beam_search(model, prompts, params, num_beams=1, max_new_tokens=12)
    np.testing.assert_array_equal(beams.tokens[:, 0], expected.tokens)
    np.testing.assert_allclose(beams.logprobs[:, 0], expected.logprobs, atol=1e-5)


class Plain(NamedTuple):
    """Hides all but the contract, so that the cache is copied and reordered."""

    inner: jd.Model

    def prefill(self, prompts, max_new_tokens):
        return self.inner.prefill(prompts, max_new_tokens)

    def decode(self, tokens, cache):
        return self.inner.decode(tokens, cache)


@pytest.mark.parametrize("config", [toys.TINY_LLAMA, toys.TINY_T5], ids=["llama", "t5"])
def test_ancestry_equals_reordering(compiled, config):
    model, params = jd.models.random_model(KEY, config), jd.BeamParams(eos=[3, 4], budget=[10, 6])
    ours, plain = (
        compiled.beam_search(m, [[1, 2, 3], [4]], params, num_beams=5, max_new_tokens=10)
        for m in (model, Plain(model))
    )
    np.testing.assert_array_equal(ours.tokens, plain.tokens)
    np.testing.assert_allclose(ours.scores, plain.scores, atol=1e-5)


class Stacked(NamedTuple):
    """A trigram model whose cache has a shared index, and layers stacked before the batch."""

    table: jax.Array

    def prefill(self, prompts, max_new_tokens):
        jax.debug.callback(lambda prompts: PREFILLED.append(len(prompts)), prompts)
        layers = jnp.stack([prompts[:, 0]] * 2)
        return self.decode(prompts[:, 1], {"index": jnp.int32(0), "layers": layers})

    def decode(self, tokens, cache):
        logits = self.table[cache["layers"][cache["index"] % 2], tokens]
        return logits, {"index": cache["index"] + 1, "layers": jnp.stack([tokens] * 2)}


PREFILLED = []


@pytest.mark.parametrize("pool", [True, False])
def test_any_cache_is_reordered_and_each_prompt_is_read_once(pool):
    PREFILLED.clear()
    table, prompts = toys.random_table(6), [[1, 2], [5, 3]]
    options = {"num_beams": 3, "max_new_tokens": 7, "pool": pool}
    beams = jd.beam_search(Stacked(jnp.asarray(table)), prompts, jd.BeamParams(eos=0), **options)
    for i, prompt in enumerate(prompts):
        expected = oracle.search(
            lambda s, p=prompt: table[*[*p, *s][-2:]], 3, 7, pool=pool, eos=[0]
        )
        oracle.assert_beams(beams, i, expected)
    jax.effects_barrier()
    assert PREFILLED == [2]


def test_a_cache_that_cannot_be_reordered_is_named():
    class Merged(NamedTuple):
        def prefill(self, prompts, max_new_tokens):
            return self.decode(prompts[:, 0], {"heads": jnp.zeros(4 * len(prompts))})

        def decode(self, tokens, cache):
            return jnp.zeros((len(tokens), 5)), cache

    with pytest.raises(ValueError, match=r"cache\['heads'\]"):
        jd.beam_search(Merged(), [[1]], num_beams=2, max_new_tokens=3)


def test_the_score_leaves_out_the_prompt_and_an_empty_prompt_has_no_hypothesis():
    prompts = jnp.array([[-1, -1, -1, 1, 2], [3, 4, 5, 1, 2], [-1] * 5, [2, 2, -1, -1, -1]])

    def search(prompts):
        model, params = toys.trigram(toys.random_table(6)), jd.BeamParams(eos=0, length_penalty=2)
        return jd.beam_search(model, prompts, params, num_beams=3, max_new_tokens=5, top_n=2)

    beams = search(prompts)
    assert np.isfinite(beams.scores[0]).all()
    np.testing.assert_array_equal(beams.scores[0], beams.scores[1])
    oracle.assert_beams(beams, 2, [])
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    sharded = jax.jit(jax.shard_map(search, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    np.testing.assert_array_equal(sharded(prompts).tokens, beams.tokens)
