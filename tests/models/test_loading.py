import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import jaxdecode as jd
from tests import references, toys

TINY = references.load("tiny")


def parts(name):
    return TINY[name]["configs"][0], references.make_tensors(TINY[name]["shapes"])


def assert_logits(folder, name, tolerance=2e-4, **options):
    """Reads all but two tokens beside a shorter prompt, and then decodes those two."""
    model, tokens = jd.models.load_model(folder, **options), TINY[name]["tokens"]

    @jax.jit
    def run(model):
        logits, cache = model.prefill(jnp.array([tokens[:-2], [1] + [-1] * 37]), 3)
        found = [logits[0]]
        for token in tokens[-2:]:
            logits, cache = model.decode(jnp.array([token, 2]), cache)
            found.append(logits[0])
        return jnp.stack(found)

    logits = run(model)
    assert logits.dtype == options.get("dtype", jnp.float32)
    np.testing.assert_allclose(
        logits.astype(jnp.float32), TINY[name]["last_logits"], atol=tolerance
    )


@pytest.mark.parametrize("name", sorted(TINY.keys() - {"transformers"}))
def test_logits_equal_transformers(tmp_path, name):
    """The 40 tokens go far past each window, and past the context that RoPE was stretched from."""
    for config in TINY[name]["configs"]:
        assert_logits(references.write_model(tmp_path, config, parts(name)[1]), name)


def test_the_text_model_of_a_gemma_that_also_reads_images(tmp_path):
    config, tensors = parts("gemma3")
    tensors = {f"language_model.{name}": tensor for name, tensor in tensors.items()}
    tensors["vision_tower.vision_model.post_layernorm.weight"] = np.ones(3, "f4")
    whole = {"model_type": "gemma3", "text_config": config, "vision_config": {}}
    assert_logits(references.write_model(tmp_path, whole, tensors), "gemma3")


def test_shards_in_bfloat16(tmp_path):
    config, tensors = parts("qwen2")
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    where = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    for shard in set(where.values()):
        chosen = {n: t.astype(jnp.bfloat16) for n, t in tensors.items() if where[n] == shard}
        save_file(chosen, tmp_path / shard)
    assert_logits(tmp_path, "qwen2", tolerance=0.4, dtype=jnp.bfloat16)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors"):
        jd.models.load_model(tmp_path)


def test_older_exports_with_buffers_and_a_copy_of_the_tied_head(tmp_path):
    config, tensors = parts("gpt2")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    tensors |= {"h.0.attn.bias": np.ones(3, bool), "lm_head.weight": tensors["wte.weight"].copy()}
    assert_logits(references.write_model(tmp_path, config, tensors), "gpt2")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "gemma"}, "gemma"),
        ("llama", {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"hidden_act": "xielu"}, "hidden_act='xielu'"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("llama", {"hidden_size": None}, "hidden_size"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"intermediate_size": 64}, "gate_proj.weight has shape"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor layers.2"),
        ("llama", {"attention_bias": False}, "k_proj.bias, which"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "sliding_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "types of 2 layers"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("linear", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("llama", {"sliding_window": 8}, "sliding_window=8"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size=8"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_would_give_wrong_logits_is_named(tmp_path, name, change, message):
    config, tensors = parts(name)
    with pytest.raises(ValueError, match=message):
        jd.models.load_model(references.write_model(tmp_path, config | change, tensors))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_cut_off_and_missing_files_are_named(tmp_path, name):
    path = references.write_model(tmp_path, *parts("gpt2")) / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        jd.models.load_model(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=name):
        jd.models.load_model(tmp_path)


def test_the_context_can_be_filled_but_not_passed():
    key = jax.random.key(0)
    model = jd.models.random_model(key, toys.TINY_LLAMA)
    output = jd.generate(key, model, [[1] * 60, [50]], max_new_tokens=5)
    np.testing.assert_array_equal(output.lengths, [5, 0])  # Token 50 is past the vocabulary.
    with pytest.raises(ValueError, match="at most 64 tokens"):
        jd.generate(key, model, [[1] * 60], max_new_tokens=6)


def test_an_unscaled_t5_with_no_head_of_its_own(tmp_path):
    case = references.load("headless_t5")
    references.write_model(tmp_path, case["config"], references.make_tensors(case["shapes"]))
    logits, _ = jd.models.load_model(tmp_path).prefill(jnp.array([[5, 6, 7]]), 1)
    np.testing.assert_allclose(logits[0], case["logits"], atol=1e-4)


def test_a_head_that_differs_from_a_tied_embedding_is_used(tmp_path):
    config, tensors = parts("llama")
    references.write_model(tmp_path, config | {"tie_word_embeddings": True}, tensors)
    assert_logits(tmp_path, "llama")


def test_a_tied_matrix_loads_under_any_of_its_names(tmp_path):
    config, tensors = parts("gpt2")
    tensors["lm_head.weight"] = tensors.pop("transformer.wte.weight")
    assert_logits(references.write_model(tmp_path, config, tensors), "gpt2")
    case = references.load("headless_t5")
    tensors = references.make_tensors(case["shapes"])
    tensors["lm_head.weight"] = -tensors["shared.weight"]
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    references.write_model(tmp_path, case["config"], tensors)
    logits, _ = jd.models.load_model(tmp_path).prefill(jnp.array([[5, 6, 7]]), 1)
    np.testing.assert_allclose(-logits[0], case["logits"], atol=1e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="is about XLA's CPU products")
@pytest.mark.parametrize("rows", [1, 3])
def test_a_cpu_multiplies_bfloat16_weights_without_widening_them(rows):
    """Writing each matrix out in float32 at every step made decoding many times slower."""
    config = toys.TINY_LLAMA | {"vocab_size": 4096, "hidden_size": 256}
    model = jd.models.random_model(jax.random.key(0), config, dtype=jnp.bfloat16)
    read = jax.jit(lambda model: model.prefill(jnp.ones((rows, 1), int), 1)[0])
    with jax.default_matmul_precision(None):
        scratch = read.lower(model).compile().memory_analysis().temp_size_in_bytes
    assert scratch < model.output_matrix.nbytes


def test_a_model_trains_as_an_nnx_module():
    model = jd.models.random_model(jax.random.key(0), toys.TINY_LLAMA)

    @nnx.jit
    def train(model, optimizer):
        def loss(model):
            _, cache = model.prefill(jnp.array([[1, 2]]), 3)
            return -jax.nn.log_softmax(model.extend(jnp.array([[3, 4]]), cache)[0])[0, 1, 5]

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value

    with jax.numpy_dtype_promotion("standard"):
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
        losses = [train(model, optimizer) for _ in range(10)]
    assert losses[-1] < 0.2 * losses[0]
