"""Weights of 8 and 4 bits, against the same weights unpacked."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxdecode as jd
from benchmarks import random_drafters
from jaxdecode.models import narrow
from jaxdecode.models.architectures import products
from jaxdecode.models.architectures.products import linear
from tests import references, toys
from tests.backends import HAS_KERNELS, ON_HOPPER
from tests.marks import slow
from tests.models import quantizers
from tests.models.quantizers import FORMS

KEY, PROMPTS, SCHEMES = jax.random.key(0), [[3, 9, 4, 3, 9], [5]], ("int8", "fp8", "int4")
EXPERTS = toys.TINY_LLAMA | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 16, "head_dim": 8}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    jd.models.save_model(jd.models.random_model(KEY, toys.TINY_LLAMA), folder)
    return load_file(folder / "model.safetensors")


def write(folder, config, tensors, settings=None):
    folder.mkdir()
    return references.write_model(folder, config | {"quantization_config": settings}, tensors)


def both(folder, form, tensors, config=toys.TINY_LLAMA, **options):
    stored, unpacked = quantizers.checkpoint(form, tensors)
    return (
        jd.models.load_model(write(folder / "narrow", config, stored, form.config), **options),
        jd.models.load_model(write(folder / "wide", config, unpacked)),
    )


@jax.jit
def logits(model, prompts=((3, 9, 4),)):
    return model.prefill(jnp.array(prompts), 1)[0]


def bits(model):
    return {x.dtype.name for x in jax.tree.leaves(model) if x.dtype.itemsize == 1}


@pytest.mark.parametrize("name", FORMS)
def test_each_format_stays_narrow_and_gives_its_weights(tmp_path, llama, name):
    form = FORMS[name]
    model, wide = both(tmp_path, form, llama)
    kind = "float8_e4m3fn" if form.is_float else f"int{form.bits}"
    for block in model.weights.blocks:
        assert {x.values.dtype.name for x in (*block.mlp, *block.attention)} == {kind}
    np.testing.assert_allclose(logits(model), logits(wide), atol=1e-4)


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.method != "fp8"])
def test_the_formats_own_libraries_read_the_tests_tensors_alike(name):
    torch, form = pytest.importorskip("torch"), FORMS[name]
    parts, wide = quantizers.matrix(np.random.default_rng(0), form, (24, 48))
    parts = {end: torch.from_dlpack(jnp.asarray(part)) for end, part in parts.items()}
    if form.method == "awq":
        unpack = pytest.importorskip("awq.utils.packing_utils").dequantize_gemm
        found = unpack(**parts, bits=4, group_size=form.block[1]).T
    else:
        library = pytest.importorskip("compressed_tensors")
        scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=form.weights)
        compressor = library.compressors.BaseCompressor.get_value_from_registry(form.format)
        found = compressor.decompress(parts, scheme)["weight"]
    np.testing.assert_allclose(found.float(), wide, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method='gptq'"),
        ({"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "awq", "bits": 3}, "bits=3"),
        ({"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "type": "float"}}}}, "num_bits=4"),
        ({"config_groups": {"a": {"weights": {"actorder": "group"}}}}, "actorder='group'"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"config_groups": ["a"]}, "quantization_config cannot be loaded"),
    ],
)
def test_another_scheme_is_refused_before_any_weights_are_read(tmp_path, settings, message):
    folder = write(tmp_path / "a", toys.TINY_LLAMA, {}, FORMS["W4A16"].config | settings)
    (folder / "model.safetensors").unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        jd.models.load_model(folder)


@pytest.mark.parametrize(
    ("name", "lost", "settings", "message"),
    [
        ("fp8 in blocks", "weight_scale_inv", {}, "float8_e4m3fn, which is not supported without"),
        ("fp8 in blocks", "nothing", {"weight_block_size": [8, 8]}, "scales have shape"),
        ("awq", "qzeros", {}, "q_proj.weight is damaged.*qzeros"),
        ("W4A16", "weight_shape", {}, "q_proj.weight is damaged.*_shape"),
        ("W4A16 with zeros", "weight_zero_point", {}, "q_proj.weight is damaged.*zero point"),
    ],
)
def test_a_missing_part_is_named(tmp_path, llama, name, lost, settings, message):
    stored, _ = quantizers.checkpoint(FORMS[name], llama)
    stored.pop(f"model.layers.0.self_attn.q_proj.{lost}", None)
    with pytest.raises(ValueError, match=message):
        jd.models.load_model(
            write(tmp_path / "a", toys.TINY_LLAMA, stored, FORMS[name].config | settings)
        )


def test_an_fp8_nan_is_refused(tmp_path, llama):
    stored, _ = quantizers.checkpoint(form := FORMS["fp8 in blocks"], llama)
    stored["model.layers.0.self_attn.q_proj.weight"][3, 1] = np.nan
    with pytest.raises(ValueError, match=r"q_proj.weight is damaged.*NaN"):
        jd.models.load_model(write(tmp_path / "a", toys.TINY_LLAMA, stored, form.config))


def test_a_matrix_that_the_checkpoint_left_wide_and_saving(tmp_path, llama):
    stored, unpacked = quantizers.checkpoint(FORMS["awq"], llama)
    left = "model.layers.1.self_attn.k_proj."
    stored = {name: each for name, each in stored.items() if not name.startswith(left)}
    stored[f"{left}weight"] = unpacked[f"{left}weight"]
    folder = write(tmp_path / "a", toys.TINY_LLAMA, stored, FORMS["awq"].config)
    jd.models.save_model(model := jd.models.load_model(folder), tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), saved, unpacked)
    assert not bits(jd.models.load_model(tmp_path / "saved"))
    with pytest.raises(FileExistsError, match="quantised"):
        jd.models.save_model(model, folder)


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.008), ("fp8", 0.03), ("int4", 0.11)])
def test_rounding_moves_weights_as_far_as_their_bits_imply(scheme, error):
    weight = np.random.default_rng(0).normal(size=(16, 384)) * np.logspace(-3, 2, 16)[:, None]
    weight[3] = 0
    found = np.asarray(narrow.quantized(jnp.float32(weight), scheme).astype(jnp.float32))
    ratios = np.linalg.norm(found - weight, axis=1) / np.linalg.norm(weight + 1e-30, axis=1)
    assert error / 2 < np.median(ratios) < error and ratios.max() < 1.3 * error
    assert not found[3].any()


@pytest.mark.parametrize("config", [EXPERTS, slow(toys.TINY_T5)], ids=["experts", "t5"])
def test_other_architectures(tmp_path, config):
    model = jd.models.random_model(KEY, config, quantize="int4")
    jd.models.save_model(model, tmp_path)
    wide, prompts = jd.models.load_model(tmp_path), [[3, 9, 4] * 3]
    found, expected = (jd.generate(KEY, each, prompts, max_new_tokens=3) for each in (model, wide))
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)
    assert bits(model) == {"int4", "int8"}
    if config is EXPERTS:
        assert model.weights.blocks[0].mlp.experts.down.values.shape == (4, 32, 16)


@pytest.mark.parametrize("method", ["mesh", slow("beams"), slow("eagle"), slow("llm"), "score"])
def test_every_method(tmp_path, llama, method):
    def run(model):
        if method == "beams":
            return jd.beam_search(model, PROMPTS, num_beams=3, max_new_tokens=5).scores
        if method == "eagle":
            eagle = random_drafters.eagle(model, toys.TINY_LLAMA, 4, 50)
            return jd.speculative_generate(KEY, model, eagle, PROMPTS, max_new_tokens=5).logprobs
        if method == "llm":
            return [x.logprobs for x in jd.LLM(model).generate(KEY, PROMPTS, max_new_tokens=5)]
        if method == "score":
            return jd.score(model, PROMPTS, [[1, 2], [3, 4]]).logprobs
        return jd.generate(KEY, model, PROMPTS, max_new_tokens=5).logprobs

    mesh = jax.make_mesh((1, 2), ("data", "model"), devices=jax.devices("cpu")[:2])
    model, wide = both(tmp_path, FORMS["awq"], llama, mesh=mesh if method == "mesh" else None)
    np.testing.assert_allclose(run(model), run(wide), atol=1e-4)
    if method == "mesh":
        assert model.weights.blocks[0].mlp.down.values.sharding.spec == jax.P(None, "model")


def test_a_loop_keeps_no_wide_copy_of_the_weights():
    config = toys.TINY_LLAMA | {"hidden_size": 256, "intermediate_size": 512}
    model = jd.models.random_model(KEY, config | {"num_hidden_layers": 12}, quantize="int8")
    loop = jax.jit(lambda model: jd.generate(KEY, model, [[1]], max_new_tokens=4))
    sizes = loop.lower(model).compile().memory_analysis()
    assert sizes.temp_size_in_bytes < sizes.argument_size_in_bytes  # A copy would be 4 times that.


def product_case(scheme, tokens, inputs=512, group=None, outputs=200):
    rng = np.random.default_rng(0)
    weight = rng.normal(0.2, 1, (outputs, inputs)) * rng.uniform(0.1, 2, (outputs, 1))
    parts = narrow.quantized(jnp.float32(weight).reshape(-1, group or inputs), scheme)
    weight = jax.tree.map(lambda part: part.reshape(outputs, -1), parts)
    x = jnp.asarray(rng.normal(size=(tokens, inputs)), jnp.bfloat16)
    values, scales, zeros = (
        0 if part is None else np.repeat(np.float64(part), inputs // part.shape[1], axis=1)
        for part in (weight.values, weight.scales, weight.zeros)
    )
    return x, weight, np.float64(x) @ ((values - zeros) * scales).T


def assert_near(found, expected):
    assert np.linalg.norm(np.float64(found) - expected) < 0.005 * np.linalg.norm(expected)


PRODUCTS = [("int8", 1, 1152), ("fp8", 9, 512, 128), ("int4", 3, 768), ("int4", 17, 256, 32)]
LARGE = [("fp8", 64, 4096), ("int8", 33, 576), ("int4", 1, 14336), ("int4", 64, 14336)]
LARGE += [("fp8", 1, 4096), ("fp8", 8, 1024, 128)]


@pytest.mark.parametrize("case", [*PRODUCTS[:3], ("int8", 5), ("fp8", 2)], ids=str)
def test_a_product_in_xla(case):
    x, weight, expected = product_case(*case)
    assert_near(jax.jit(products._in_xla)(x, weight), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [*PRODUCTS, *LARGE, ("int8", 16, 512, 16, 3)], ids=str)
def test_the_kernel(case):
    x, weight, expected = product_case(*case)
    assert "mosaic_gpu" in jax.jit(linear).lower(x, weight).as_text()
    assert_near(jax.jit(linear)(x, weight), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_whole_model_in_the_kernel(scheme):
    """Steps of two tokens take the kernel. Scoring reads 80 at once, which is past its limit."""
    config = {"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "num_hidden_layers": 2}
    config |= {"intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    key, prompts = jax.random.key(0), np.random.default_rng(0).integers(512, size=(2, 40))
    model = jd.models.random_model(key, config, dtype=jnp.bfloat16, quantize=scheme)
    output = jd.generate(key, model, prompts, max_new_tokens=40)
    expected = np.asarray(jd.score(model, prompts, output.tokens).logprobs)
    np.testing.assert_allclose(output.logprobs, expected, atol=0.1)
    assert expected.std() > 0.3


@pytest.mark.skipif(not HAS_KERNELS or ON_HOPPER, reason="needs JAX 0.11.2, and a GPU runs it")
@pytest.mark.parametrize("case", PRODUCTS, ids=str)
def test_the_kernel_interpreted_and_lowered(case, pretend_gpu, capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from pallas_kernels.mosaic import matmul

    x, weight, expected = product_case(*case)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        assert_near(matmul.multiply(x, weight.values, weight.scales, weight.zeros), expected)
    assert "RACE DETECTED" not in capfd.readouterr().out
    pretend_gpu(9)
    product = jax.jit(lambda x: linear(x, weight))
    assert "mosaic_gpu" in product.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    assert_near(product(x), expected)
    assert_near(jax.jvp(product, [x], [x])[1], expected)
