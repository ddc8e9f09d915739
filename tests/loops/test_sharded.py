"""The loops on tensor-parallel weights and a sharded batch, on eight CPU devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from jaxdecode.attention import routes
from tests import decoders, eagles, references, toys
from tests.backends import HAS_KERNELS
from tests.drafters import test_eagle
from tests.marks import slow
from tests.test_devices import assert_same, collective_sizes

KEY, PARAMS = jax.random.key(0), jd.SamplingParams(temperature=0.8, top_k=20)
# Wide enough that a device's share of the logits, the cache or any matrix dwarfs an activation.
CONFIG = {"model_type": "qwen3", "vocab_size": 16000, "hidden_size": 32, "intermediate_size": 2048}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 4}
CONFIG |= {"head_dim": 128, "max_position_embeddings": 64}
PROMPTS = np.array([[1, 2, 3], [-1, -1, 15999], [4, 4, -1], [7, 8, 7]], np.int32)
TREE = jd.Tree.from_choices([[0], [1]])


def mesh_of(kind, shape=(2, 4), names=("data", "model")):
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def sample(model, prompts):
    processors = [jd.Penalties(repetition=1.3), jd.Guidance(1.2, negative_prompts=[[5]])]
    options = {"max_new_tokens": 5, "processors": processors, "budget": [5, 2, 5, 4]}
    return jd.generate(KEY, model, prompts, PARAMS, kept_bitmask=True, **options)


def search(model, prompts):
    return jd.beam_search(model, prompts, num_beams=2, max_new_tokens=5)


def speculate(model, prompts, tree=None):
    drafter = jd.ModelDrafter(model, tree)
    return jd.speculative_generate(KEY, model, drafter, prompts, max_new_tokens=5, drafts=1)


def speculate_on_a_tree(model, prompts):
    return speculate(model, prompts, TREE)


def serve(model, prompts):
    slots = jd.slots_init(model, num_slots=4, max_prompt_length=3, max_new_tokens=5)
    slots, _ = jd.slots_admit(KEY, model, slots, 3, prompts.max(0))
    slots, info = jd.slots_step(model, slots, steps=2)
    return info, slots.finished, jd.slots_release(slots, 3)[1]


@functools.cache
def unsharded(loop):
    return jax.jit(loop)(jd.models.random_model(KEY, CONFIG), PROMPTS)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("loop", "kind"),
    [
        *((loop, AxisType.Explicit) for loop in (sample, search, speculate_on_a_tree, serve)),
        (speculate, AxisType.Auto),
        *(slow(loop, AxisType.Auto) for loop in (sample, search, speculate_on_a_tree, serve)),
        slow(speculate, AxisType.Explicit),
    ],
)
def test_a_loop_gives_the_unsharded_result_and_moves_nothing_large(loop, kind):
    mesh = mesh_of(kind)
    given = (
        jd.models.random_model(KEY, CONFIG, mesh=mesh),
        jax.device_put(PROMPTS, NamedSharding(mesh, P("data"))),
    )
    compiled = jax.jit(loop).lower(*given).compile()
    assert_same(compiled(*given), unsharded(loop))
    # The smallest of those is a device's share of a step's logits, at 2 x 4,000. The sampler
    # exchanges 256 candidates for each row and device, whatever the vocabulary.
    assert 0 < max(collective_sizes(compiled)) <= 2 * 4 * 256 * 2


def test_weights_and_cache_are_split_and_steps_work_under_a_mesh_of_other_names(tmp_path):
    tiny = references.load("tiny")["gemma3"]
    references.write_model(tmp_path, tiny["configs"][0], references.make_tensors(tiny["shapes"]))
    mesh, prompts = mesh_of(AxisType.Explicit, (4, 2), ("dp", "tp")), PROMPTS.clip(max=39)
    with pytest.raises(ValueError, match="Pass mesh_axes="):
        jd.models.load_model(tmp_path, mesh=mesh)
    expected = jd.generate(KEY, jd.models.load_model(tmp_path), prompts, max_new_tokens=9).tokens
    expected = np.asarray(expected)
    with jax.set_mesh(mesh):
        model = jd.models.load_model(tmp_path, mesh=mesh, mesh_axes=("dp", "tp"))
        matrices = [weight for weight in jax.tree.leaves(model) if weight.ndim == 2]
        assert all(2 * each.addressable_shards[0].data.size == each.size for each in matrices)
        state, _ = jd.generate_init(KEY, model, prompts, max_new_tokens=9)
        state, info = jd.generate_step(model, state)
        assert info.tokens[1] == expected[1, 1]
        for cached in jax.tree.leaves(state.cache.layers):
            assert cached.addressable_shards[0].data.shape[:3:2] == (1, 1)
        infos = jd.stream(
            KEY, model, prompts, max_new_tokens=9, drafter=jd.PromptLookup(), drafts=1
        )
        tokens = np.hstack([info.tokens for info in infos])
    assert [row[row >= 0].tolist() for row in tokens] == expected.tolist()


def test_a_users_decoder_with_medusa_and_eagle(tmp_path, pretend_costs):
    pretend_costs(0.0)
    mesh, weights = mesh_of(AxisType.Explicit), decoders.weights()
    after = decoders.next_logits(decoders.full_pass(weights))
    expected = [decoders.greedy(after, prompt, 6) for prompt in decoders.PROMPTS]

    eagle, _ = test_eagle.load(tmp_path, jd.DynamicTree(num_nodes=3, depth=1, width=2))
    medusa = jd.MedusaDrafter(toys.random_heads(decoders.WIDTH, decoders.VOCAB), TREE)
    with jax.set_mesh(mesh):
        weights = jax.device_put(weights, P())
        weights["layers"]["out"] = jax.device_put(weights["layers"]["out"], P(None, "model"))
        model = jd.from_decoder(eagles.tapped, weights, head=decoders.head)
        for drafter in jax.device_put((eagle, medusa), P()):
            output = jd.speculative_generate(
                KEY, model, drafter, decoders.PROMPTS, decoders.GREEDY, max_new_tokens=6
            )
            assert output.tokens.tolist() == expected and output.drafted.any()


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
def test_the_kernels_lower_for_cuda_on_a_mesh(pretend_gpu, monkeypatch):
    pretend_gpu(9)
    monkeypatch.setattr(routes, "_prompt_in_cudnn", routes._in_xla)  # cuDNN is not installed.
    jax.clear_caches()
    model = jd.models.random_model(KEY, CONFIG, dtype=jnp.bfloat16, mesh=mesh_of(AxisType.Explicit))
    loop = jax.jit(lambda model: jd.generate(KEY, model, PROMPTS, PARAMS, max_new_tokens=5))
    assert "mosaic_gpu" in loop.trace(model).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "config",
    [toys.TINY_T5 | {"vocab_size": 52}, toys.TINY_LLAMA],
    ids=["t5", "sizes that do not divide"],
)
def test_scores_and_their_gradients(config):
    def loss(model):
        return jd.score(
            model, PROMPTS.clip(max=9), np.arange(80).reshape(4, 2, 10) % 50
        ).logprobs.mean()

    def step(model):
        before, gradients = jax.value_and_grad(loss)(model)
        return before, loss(jax.tree.map(lambda a, b: a + 0.1 * b, model, gradients))

    expected = jax.jit(step)(jd.models.random_model(KEY, config))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit)):
        assert_same(jax.jit(step)(jd.models.random_model(KEY, config, mesh=mesh)), expected)
    assert expected[1] > expected[0] + 0.01
