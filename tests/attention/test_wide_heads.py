"""Gemma 3's heads of 256 in bfloat16, against the same weights in float32, which XLA serves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import toys

pytestmark = pytest.mark.gpu
KEY = jax.random.key(0)
CONFIG = toys.TINY_LLAMA | {"model_type": "gemma3_text", "vocab_size": 4096, "hidden_size": 256}
CONFIG |= {"head_dim": 256, "sliding_window": 48, "sliding_window_pattern": 2}
CONFIG |= {"max_position_embeddings": 1024}
TOKENS = np.random.default_rng(0).integers(4096, size=200).tolist()


@pytest.fixture(scope="module")
def model():
    return jd.models.random_model(KEY, CONFIG, dtype=jnp.bfloat16)


def assert_follows(model, prompt, output):
    wide = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), model)
    tokens, logprobs = output.tokens.reshape(1, -1), output.logprobs.reshape(1, -1)
    np.testing.assert_allclose(logprobs, jd.score(wide, [prompt], tokens).logprobs, atol=0.3)
    assert np.abs(logprobs - jd.score(wide, [prompt[::-1]], tokens).logprobs).max() > 1


@pytest.mark.parametrize("new", [10, 40, 120])
def test_a_slot_resumes(model, new):
    slots = jd.slots_init(model, num_slots=2, max_prompt_length=256, max_new_tokens=8)
    text = []
    for turn in (TOKENS[:70], TOKENS[70 : 70 + new]):
        slots, _ = jd.slots_admit(KEY, model, slots, 0, turn, resume=bool(text))
        slots, output = jd.slots_release(jd.slots_step(model, slots, steps=8)[0], 0)
        assert_follows(model, text + turn, output)
        text += turn + output.tokens.tolist()


@pytest.mark.parametrize("nodes", [16, 64])
def test_a_tree_is_verified(model, nodes):
    tree = jd.Tree.from_accuracies([[0.4, 0.2, 0.1, 0.05]] * 4, nodes)
    zeros = jnp.zeros((4, 1, 256, 256), jnp.bfloat16)
    heads = jd.models.MedusaHeads(zeros, zeros[:, :, 0], model.output_matrix, zeros[:, 0])
    drafter = jd.MedusaDrafter(heads, tree)
    output = jd.speculative_generate(KEY, model, drafter, [TOKENS[:70]], max_new_tokens=16)
    assert tree.num_nodes == nodes
    assert_follows(model, TOKENS[:70], output)
