"""With `jax_enable_x64`, every step gives the same values in the same dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import rows
from tests.backends import HAS_KERNELS, Backend

KINDS = ["peaked", "tied", "masked"]


def sampling(key, logits, on):
    params = jd.SamplingParams(temperature=0.7, top_k=[5, 0, 3], top_p=0.9, min_p=0.01)
    logits = logits[:, 0]
    drawn = on.sample_with_logprobs(key, logits, params, max_kept=3)
    probs = on.softmax(logits, params)
    scored = (
        on.logprobs(logits, drawn.token, top_n=2),
        on.logprobs(logits, [1, 2, 3], kept=drawn.kept),
    )
    again = on.sample_from_probs(key, probs, rows=[0, 0]), on.renormalize(probs, None)
    return drawn, probs, scored, again, on.entropy(logits), on.top_k(logits, 3)


def processing(key, logits, on):
    history = jd.history_init([[1, 2, 1], [3], [4]], 2, vocab_size=logits.shape[2]).append(
        [2, 3, 4]
    )
    penalties = [jd.Penalties(repetition=1.3, presence=0.1)]
    others = [jd.DRY(0.5), jd.NoRepeatNgram(2), jd.BannedWords([[2, 1]]), jd.MinLength(3, eos=0)]
    others += [jd.LogitBias({5: 1.0}), jd.Guidance(1.5, negative_logits=logits[:, ::-1])]
    more = {
        "top_n_sigma": 3,
        "typical_p": 0.9,
        "epsilon": 1e-4,
        "eta": 1e-3,
        "xtc_probability": 0.5,
    }
    return (
        on.sample(key, logits[:, 0], processors=penalties, history=history, bitmask=[-1] * 9),
        jd.process(logits, penalties + others, history.branch([[1, 2]] * 3)),
        jd.filter_logits(logits, jd.SamplingParams(**more), implementation="xla"),
    )


def searching(key, logits, on):
    params = jd.BeamParams(eos=5, length_penalty=0.5, diversity_rate=0.1)
    state, info = on.beam_step(jd.beam_init(3, 3, 4), logits, params)
    kept, _ = on.beam_step(jd.beam_init(3, 3, 4, pool=False), logits, params)
    whole = jd.gather_tree(info.tokens[..., None], info.parents[..., None], eos=5)
    return info, jd.beam_finalize(state, params), jd.beam_finalize(kept), whole


def verifying(key, logits, on):
    tree, drafts = jd.Tree.from_choices([[0], [1]]), on.sample(key, logits[:, :2])
    nodes = jd.scatter_drafts(on.head_top_k(logits, 2), tree)
    verdict = on.verify_tree(key, nodes, None, logits, tree, eos=2)
    siblings = jd.scatter_drafts(on.sample_distinct(key, logits[:, :1], 2), tree)
    return (
        on.verify_chain(key, drafts, logits[:, :2], logits[:, ::-1], budget=2),
        on.verify_chain_from_probs(key, drafts, None, jnp.exp(logits), method="token"),
        on.verify_tree(key, siblings, logits, logits[:, ::-1], tree),
        on.verify_tree(key, nodes, None, logits, tree, method="lossy_typical"),
        (verdict, jd.pack_paths(verdict), jd.accept_paths(nodes, nodes, tree.paths)),
        (jd.verify_ids(drafts, nodes), jd.draft_length([1, 12], 64)),
    )


@pytest.mark.parametrize("steps", [sampling, processing, searching, verifying])
def test_steps(compiled, steps):
    logits = jnp.stack([rows.make(KINDS, 300, seed=seed) for seed in range(3)], 1)

    def run():
        return jax.jit(lambda logits: steps(jax.random.key(0), logits, compiled))(logits)

    expected = jax.tree.leaves(jax.device_get(run()))
    with jax.enable_x64():
        found = jax.tree.leaves(jax.device_get(run()))
    for wide, narrow in zip(found, expected, strict=True):
        assert wide.dtype == narrow.dtype
        np.testing.assert_allclose(wide, narrow, rtol=1e-5)


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize("steps", [sampling, processing, searching, verifying])
def test_the_kernels_lower(steps):
    with jax.enable_x64():
        run = jax.jit(lambda logits: steps(jax.random.key(0), logits, Backend("mosaic", False)))
        traced = run.trace(jax.ShapeDtypeStruct((3, 3, 5000), jnp.float32))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
