"""A gated feed-forward layer's kernel, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.models.architectures.layers import Dense
from tests.backends import HAS_KERNELS, ON_HOPPER

# Tokens, inputs and outputs. Past 768 inputs the kernel reuses its buffers.
SIZES = [(16, 576, 48), (3, 1024, 32), (100, 64, 16)]


def make(tokens, inputs, outputs):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1, tokens, inputs)).astype(jnp.bfloat16)
    weight = rng.normal(0, inputs**-0.5, (2 * outputs, inputs)).astype(jnp.bfloat16)
    gate, up = np.split(np.float64(x) @ np.float64(weight).T, 2, axis=2)
    return jax.device_put((Dense(weight), x)), gate / (1 + np.exp(-gate)) * up


def assert_near(found, expected):
    np.testing.assert_allclose(np.float64(found), expected, rtol=0.03, atol=0.003)


def gated(dense, x):
    return dense.gated(x, "silu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [*SIZES, (2, 576, 1536), (64, 896, 4096), (128, 960, 2048), (21, 2048, 512)], ids=str
)
def test_the_kernel(sizes):
    operands, expected = make(*sizes)
    assert "mosaic_gpu" in jax.jit(gated).lower(*operands).as_text()
    assert_near(jax.jit(gated)(*operands), expected)


@pytest.mark.gpu
def test_a_bad_token_spoils_no_other():
    (dense, x), expected = make(*SIZES[0])
    found = np.float64(jax.jit(lambda x: gated(dense, x.at[0, 0].set(jnp.nan)))(x))
    assert np.isnan(found[0, 0]).all()
    assert_near(found[:, 1:], expected[:, 1:])


@pytest.mark.gpu
def test_a_whole_model_in_the_kernel():
    """Steps of four tokens take the kernel. Scoring reads 320 at once, which is past its limit."""
    config = {"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2}
    config |= {"intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    key, prompts = jax.random.key(0), np.random.default_rng(0).integers(512, size=(4, 40))
    model = jd.models.random_model(key, config, dtype=jnp.bfloat16)
    output = jd.generate(key, model, prompts, max_new_tokens=40)
    expected = np.asarray(jd.score(model, prompts, output.tokens).logprobs)
    np.testing.assert_allclose(output.logprobs, expected, atol=0.1)
    assert expected.std() > 0.3


@pytest.mark.skipif(not HAS_KERNELS or ON_HOPPER, reason="needs JAX 0.11.2, and a GPU runs it")
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_the_kernel_interpreted_and_lowered(sizes, pretend_gpu, capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    (dense, x), expected = make(*sizes)
    pretend_gpu(9)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        assert_near(jax.jit(gated)(dense, x), expected)
    assert "RACE DETECTED" not in capfd.readouterr().out
    run = jax.jit(lambda x: gated(dense, x))
    assert "mosaic_gpu" in run.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert_near(run(x), expected)
    gate, _ = np.split(np.float64(x) @ np.float64(dense.weight).T, 2, axis=2)
    slope = expected * (2 + gate / (1 + np.exp(gate)))  # Along `x` itself.
    np.testing.assert_allclose(np.float64(jax.jvp(run, [x], [x])[1]), slope, rtol=0.05, atol=0.03)


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernel needs JAX 0.11.2")
def test_what_the_kernel_would_get_wrong_is_left_to_xla(pretend_gpu):
    (dense, x), _ = make(*SIZES[0])
    pretend_gpu(9)
    wide = jax.tree.map(lambda each: each.astype(jnp.float32), (dense, x))
    for operands, activation in [
        ((Dense(dense.weight, bias=dense.weight[:, 0]), x), "silu"),
        ((dense, x), "gelu"),
        (wide, "silu"),
        (make(16, 96, 48)[0], "silu"),
        (make(16, 64, 24)[0], "silu"),
    ]:
        traced = jax.jit(Dense.gated, static_argnums=2).trace(*operands, activation)
        assert "mosaic_gpu" not in traced.lower(lowering_platforms=("cuda",)).as_text()
