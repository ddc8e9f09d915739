"""The steps under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import rows

KEY = jax.random.key(0)
PARAMS = jd.SamplingParams(temperature=0.8, top_k=20, top_p=0.9)


@pytest.fixture
def logits():
    return rows.make(["peaked", "wide", "tied", "masked"] * 2, 400)


def test_vmap_over_everything(compiled, logits):
    keys, params = jax.random.split(jax.random.key(0), 8), rows.stack(rows.random_settings(8))
    for step, arguments in [
        (compiled.sample, (keys, logits, params)),
        (compiled.softmax, (logits, params)),
        (lambda x: compiled.top_k(x, 3)[1], (logits,)),
    ]:
        np.testing.assert_allclose(jax.vmap(step)(*arguments), step(*arguments), rtol=1e-6)


def test_vmap_over_one_argument_at_a_time(compiled, logits):
    def draw(key=KEY, logits=logits, temperature=1.0, source=(0, 1, 1)):
        params = jd.SamplingParams(temperature=temperature, top_p=[0.5, 0.9, 1.0])
        return compiled.sample(key, logits, params, rows=source)

    for name, values in {
        "key": jax.random.split(jax.random.key(0), 2),
        "logits": jnp.stack([logits, logits[::-1]]),
        "temperature": jnp.array([0.5, 3.0]),
        "source": jnp.array([[7, 1, 2], [3, 3, 8]]),
    }.items():
        mapped = jax.vmap(lambda value, name=name: draw(**{name: value}))(values)
        np.testing.assert_array_equal(mapped, [draw(**{name: value}) for value in values])


def test_nested_vmap_over_keys_shares_the_logits(backend, logits):
    keys = jax.random.split(jax.random.key(0), (2, 2))
    mapped = jax.vmap(jax.vmap(lambda key: backend.sample(key, logits[:2])))(keys)
    np.testing.assert_array_equal(mapped[1, 0], jd.sample(keys[1, 0], logits[:2]))


def test_scan_and_while_loop(compiled, logits):
    keys = jax.random.split(jax.random.key(0), 3)
    expected = [compiled.sample(key, logits, PARAMS) for key in keys]
    _, scanned = lax.scan(lambda _, key: (None, compiled.sample(key, logits, PARAMS)), None, keys)
    np.testing.assert_array_equal(scanned, expected)
    _, last = lax.while_loop(
        lambda state: state[0] < 3,
        lambda state: (state[0] + 1, compiled.sample(keys[state[0]], logits, PARAMS)),
        (0, expected[0]),
    )
    np.testing.assert_array_equal(last, expected[-1])


def test_shard_map(compiled, logits):
    def steps(keys, logits, params):
        drawn = compiled.sample_with_logprobs(keys, logits, params)
        return drawn, compiled.logprobs(logits, drawn.token, top_n=2), compiled.entropy(logits)

    mesh, keys = (
        jax.sharding.Mesh(jax.devices()[:4], ("batch",)),
        jax.random.split(jax.random.key(0), 8),
    )
    specs = {"in_specs": (P("batch"), P("batch"), P()), "out_specs": P("batch")}
    sharded = jax.jit(jax.shard_map(steps, mesh=mesh, **specs))(keys, logits, PARAMS)
    for got, expected in zip(
        *map(jax.tree.leaves, (sharded, steps(keys, logits, PARAMS))), strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_gradients_hold_the_kept_set_fixed(compiled, logits):
    kept, tokens = compiled.filter_logits(logits, PARAMS) > -jnp.inf, logits.argmax(1)
    mix = jax.random.normal(jax.random.key(0), logits.shape)

    def ours(logits, temperature):
        params = jd.SamplingParams(**vars(PARAMS) | {"temperature": temperature})
        return (
            compiled.logprobs(logits, tokens, params).value.sum(),
            compiled.entropy(logits, params).sum(),
            (compiled.softmax(logits, params) * mix).sum(),
            jnp.where(kept, compiled.filter_logits(logits, params) * mix, 0).sum(),
            compiled.top_k(logits, 2)[0].sum(),
        )

    def plain(logits, temperature):
        scaled = jnp.where(kept, logits, 0) / temperature
        logprobs = jnp.where(kept, jax.nn.log_softmax(scaled, where=kept), 0)
        probs = jnp.where(kept, jnp.exp(logprobs), 0)
        return (
            logprobs[jnp.arange(8), tokens].sum(),
            -(probs * logprobs).sum(),
            (probs * mix).sum(),
            jnp.where(kept, logits * mix, 0).sum(),
            lax.top_k(logits, 2)[0].sum(),
        )

    got, expected = (jax.jit(jax.jacrev(f, (0, 1)))(logits, 0.8) for f in (ours, plain))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, equal_nan=False)


def test_second_derivatives():
    row = jnp.array([0.3, -1.0, 2.0])
    ours = jax.hessian(lambda row: jd.logprobs(row, 1).value)(row)
    np.testing.assert_allclose(
        ours, jax.hessian(lambda x: jax.nn.log_softmax(x)[1])(row), atol=1e-6
    )


def test_no_token_has_no_gradient_whatever_its_row_holds(compiled):
    logits = jnp.array([[jnp.nan, 0], [-jnp.inf, -jnp.inf], [jnp.inf, 0], [1, 2], [0, 0]])
    tokens = jnp.array([-1, -1, -1, -1, 0])
    gradient = jax.grad(lambda logits: compiled.logprobs(logits, tokens).value.sum())(logits)
    np.testing.assert_array_equal(gradient, [[0, 0]] * 4 + [[0.5, -0.5]])


def test_empty_batches():
    logits = jnp.zeros((0, 3, 7))
    assert jd.sample(KEY, logits, PARAMS).shape == (0, 3)
    assert jd.softmax(logits, PARAMS).shape == (0, 3, 7)
    assert jd.top_k(logits, 2)[1].shape == (0, 3, 2)
