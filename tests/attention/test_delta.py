"""Each form of the gated delta rule against its recurrence in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdecode.attention import delta
from tests.backends import HAS_KERNELS, ON_HOPPER


def make(dtype, rows, heads, new, key_size, value_size, is_repetitive=False):
    """The operands, and the final state and the outputs that they must give."""
    rng = np.random.default_rng(0)
    query, key = rng.normal(size=(2, rows, heads, new, key_size))
    key = key[:, :, :1] + 0.05 * key if is_repetitive else key  # The hardest case for a solver.
    query, key = (x / np.linalg.norm(x, axis=3, keepdims=True) for x in (query, key))
    vectors = [
        x.astype(dtype) for x in (query, key, rng.normal(size=(rows, heads, new, value_size)))
    ]
    rates = np.logspace(-3, 1, heads)[:, None] * rng.random((rows, heads, new))
    beta = 1 - rng.random(rates.shape) * (0.02 if is_repetitive else 1)
    tokens = delta.Tokens(*vectors, np.float32(-rates), np.float32(beta))
    start = rng.normal(size=(rows, heads, key_size, value_size)).astype("f4")
    state, outputs = np.float64(start), []
    for q, k, v, g, b in zip(*(np.moveaxis(x.astype("f8"), 2, 0) for x in tokens), strict=True):
        state = state * np.exp(g)[..., None, None]
        update = b[..., None] * (v - np.einsum("rhk,rhkv->rhv", k, state))
        state = state + k[..., None] * update[:, :, None]
        outputs.append(np.einsum("rhk,rhkv->rhv", q, state))
    return (start, tokens), (state, np.stack(outputs, 2))


def assert_close(found, expected, tolerance):
    for ours, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours).astype("f8"), right, atol=tolerance)


@pytest.mark.parametrize(("new", "is_repetitive"), [(1, False), (23, False), (150, True)])
def test_xla(new, is_repetitive):
    operands, expected = make(np.float32, 2, 3, new, 8, 6, is_repetitive)
    assert_close(jax.jit(delta.over_prompt)(*operands), expected, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [(2, 3, 1000, 128, 128), (1, 40, 130, 64, 192), (1, 2, 300, 128, 64, True)]
)
def test_the_kernel(case):
    operands, expected = make(jnp.bfloat16, *case)
    assert "mosaic_gpu" in jax.jit(delta.over_prompt).lower(*operands).as_text()
    for function in (delta.over_prompt, delta._in_xla):
        assert_close(jax.jit(function)(*operands), expected, 0.15 if case[5:] else 0.05)


@pytest.mark.skipif(not HAS_KERNELS or ON_HOPPER, reason="needs JAX 0.11.2, and a GPU runs it")
def test_the_kernel_interpreted_and_lowered(capfd, pretend_gpu):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    operands, expected = make(jnp.bfloat16, 1, 2, 150, 128, 128)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        assert_close(jax.jit(delta._in_mosaic)(*operands), expected, 0.05)
    assert "RACE DETECTED" not in capfd.readouterr().out
    pretend_gpu(9)
    jax.clear_caches()
    traced = jax.jit(delta.over_prompt).trace(*operands)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    slope = jax.grad(lambda state: delta.over_prompt(state, operands[1])[0].sum())
    assert jax.eval_shape(slope, operands[0]).shape == operands[0].shape
