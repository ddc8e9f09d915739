"""A bundled model's weights, by name, in the tools that users train with."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jaxdecode as jd
from tests import toys

KEY, DOWN = jax.random.key(0), nnx.PathContains("down")


def model_of(seed):
    return jd.models.random_model(jax.random.key(seed), toys.TINY_LLAMA)


def loss(model):
    return -jd.score(model, [[1, 2]], [[3, 4]]).logprobs.sum()


def changed(old, new):
    pairs = zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True)
    return [jax.tree_util.keystr(path) for (path, a), b in pairs if (a != b).any()]


def test_nnx_filters_and_optax_masks_train_the_same_projections():
    start, model = model_of(0), model_of(0)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=DOWN)
    optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, DOWN))(model))
    assert changed(start, model) == [f".weights.blocks[{i}].mlp.down.value" for i in (0, 1)]
    assert loss(model) < loss(start)

    is_frozen = jax.tree.map_with_path(lambda p, _: "down" not in jax.tree_util.keystr(p), start)
    masked = optax.chain(optax.sgd(0.1), optax.freeze(is_frozen))
    updates, _ = masked.update(jax.grad(loss)(start), masked.init(start))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6),
        optax.apply_updates(start, updates),
        model,
    )


def test_a_weight_that_is_set_by_name_is_the_one_that_runs():
    model = model_of(0)
    model.weights.norm[...] = jnp.zeros(32)
    np.testing.assert_allclose(loss(model), 2 * np.log(50), rtol=1e-5)


def test_a_model_can_be_pickled():
    model = model_of(0)
    copy = pickle.loads(pickle.dumps(model))
    assert jax.tree.structure(copy) == jax.tree.structure(model) and loss(copy) == loss(model)


def test_orbax_saves_and_restores_them_by_name(tmp_path):
    saved, model = model_of(0), model_of(1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", nnx.state(saved))
        checkpointer.wait_until_finished()
        nnx.update(model, checkpointer.restore(tmp_path / "step", nnx.state(model)))
        tree = checkpointer.metadata(tmp_path / "step").item_metadata.tree
    assert tree["weights"]["blocks"]["1"]["mlp"]["down"]["value"].shape == (32, 48)
    assert changed(saved, model) == [] and loss(model) == loss(saved)
