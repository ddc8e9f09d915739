import importlib
import inspect
import os
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.reductions import backends, interface
from tests import triton_on_cpu
from tests.backends import HAS_KERNELS, HAS_TRITON, ON_HOPPER
from tests.marks import slow
from tests.test_package import ROOT

KEY = jax.random.key(0)
ALL = jd.SamplingParams(temperature=0.7, top_k=50, top_p=0.9, min_p=0.01)


def lowered(step, logits, platform, implementation=None):
    traced = jax.jit(lambda logits: step(logits, implementation=implementation)).trace(logits)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def draw(logits, **options):
    return jd.sample(KEY, logits, ALL, **options)


def edited_draw(logits, **options):
    history = jd.history_init([[0]] * 3, 1, vocab_size=logits.shape[1])
    processors = [
        jd.LogitBias({0: 1.0}),
        jd.Penalties(),
        jd.BannedWords([[0]]),
        jd.NoRepeatNgram(2),
        jd.MinLength(1, 0),
    ]
    edits = {"processors": processors, "history": history, "bitmask": jnp.ones((3, 9), int)}
    return jd.sample(KEY, logits, jd.SamplingParams(top_p=0.9), **edits, **options)


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize(
    ("vocab", "dtype"), [(131072, jnp.bfloat16), (50257, jnp.float16), (1, jnp.float32)]
)
@pytest.mark.parametrize(
    ("kernel", "step"),
    [
        ("draw", draw),
        ("draw", lambda x, **options: jd.sample_from_probs(KEY, x, rows=[0, 0], **options)),
        ("draw", edited_draw),
        ("cut", lambda x, **options: jd.softmax(x, ALL, **options)),
        (
            "draw_and_cut",
            lambda x, **options: jd.sample_with_logprobs(KEY, x, ALL, **options).logprob,
        ),
        ("merge", lambda x, **options: jd.beam_step(jd.beam_init(1, 3, 2), x[None], **options)),
        ("top_k", lambda x, **options: jd.top_k(x, min(50, x.shape[1]), **options)),
    ],
)
def test_kernels_lower_for_cuda(kernel, step, vocab, dtype):
    text = lowered(step, jax.ShapeDtypeStruct((3, vocab), dtype), "cuda", "mosaic")
    assert text.count("custom_call @mosaic_gpu") == 2 + (kernel == "merge")
    assert f"jaxdecode_{kernel}" in text
    copies = (
        "pad" if "cut" in kernel else "pad|convert"
    )  # These widen rows, if only for a gradient.
    assert vocab == 1 or not re.search(rf"stablehlo.({copies}).*x{vocab}x(b?f16|f32)", text)


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
def test_the_ends_of_steps_lower_for_cuda_on_a_mesh(pretend_gpu):
    pretend_gpu(9)
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    logits = jax.device_put(
        np.zeros((4, 2, 256), np.float32), jax.NamedSharding(mesh, jax.P("data"))
    )
    history = jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), jd.history_init([[0]] * 8, 3))
    options = {"processors": [jd.Catalogue([[1, 2]])], "history": history}
    state, tree = jd.beam_init(4, 2, 3), jd.Tree.from_choices([[0]])

    def steps(logits):
        verdict = jd.verify_tree(KEY, jnp.zeros((4, 2), jnp.int32), None, logits, tree)
        return verdict, jd.beam_step(state, logits, **options)

    text = jax.jit(steps).trace(logits).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxdecode_accept" in text and "jaxdecode_walk" in text


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
def test_typical_sampling_lowers_for_cuda_with_no_loop():
    def typical(logits, **options):
        return jd.sample(KEY, logits, jd.SamplingParams(typical_p=0.9), **options)

    text = lowered(typical, jax.ShapeDtypeStruct((3, 50257), jnp.bfloat16), "cuda", "mosaic")
    assert "jaxdecode_radius" in text and "stablehlo.while" not in text


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
@pytest.mark.parametrize(("vocab", "dtype"), [(131072, jnp.bfloat16), (50257, jnp.float32)])
def test_verification_lowers_for_cuda_and_writes_out_no_distribution(vocab, dtype):
    def verify(logits, **options):
        return jd.verify_chain(KEY, jnp.zeros((2, 3), int), logits[:, 1:], logits, ALL, **options)

    traced = jax.jit(lambda x: verify(x, implementation="mosaic")).trace(
        jnp.zeros((2, 4, vocab), dtype)
    )
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxdecode_residual" in text
    assert not re.search(rf"stablehlo.exponential.*x{vocab}x", text)


def test_each_back_end_provides_the_interface(backend):
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.kind) for each in found if each.name != "self"]

    if backend.name == "xla":
        module, protocol = backends.xla, interface.Reductions
    else:
        module = importlib.import_module(f"pallas_kernels.{backend.name}")
        protocol = interface.Kernels
    names = [name for name in dir(protocol) if not name.startswith("_")]
    assert sorted(module.__all__) == names
    for name in names:
        assert parameters(getattr(module, name)) == parameters(getattr(protocol, name)), name


def test_the_default_is_the_kernel_on_hopper_and_xla_elsewhere(pretend_gpu):
    pretend_gpu(9.0)
    logits = jnp.zeros((2, 77))
    if HAS_KERNELS:
        assert "mosaic_gpu" in lowered(draw, logits, "cuda")
        assert "mosaic_gpu" not in lowered(draw, logits, "cpu")
        large_k = lowered(lambda x, **o: jd.top_k(x, 2000, **o), jnp.zeros(3000), "cuda")
        assert "mosaic_gpu" not in large_k
    else:
        with pytest.warns(UserWarning, match="need JAX 0.11.2"):
            assert "mosaic_gpu" not in lowered(draw, logits, "cuda")
        with warnings.catch_warnings(action="error"):
            lowered(draw, logits[:1], "cuda")


def test_older_gpus_use_xla_and_refuse_the_kernels(pretend_gpu):
    pretend_gpu(7.0)
    assert "mosaic_gpu" not in lowered(draw, jnp.zeros(78), "cuda")
    for kind in ("mosaic", "triton"):
        with pytest.raises(ValueError, match=rf"'{kind}' cannot run.*has capability 7\.0"):
            draw(jnp.zeros(78), implementation=kind)


@pytest.mark.skipif(not HAS_TRITON or ON_HOPPER, reason="needs jax-triton, and is for CPUs")
@pytest.mark.parametrize("fault", ["failed on this GPU .RuntimeError: no ptxas", "wrong result"])
def test_xla_takes_over_from_kernels_that_fail_with_one_warning(pretend_gpu, monkeypatch, fault):
    def broken(*inputs, out_type, **options):
        if fault != "wrong result":
            raise RuntimeError("no ptxas")
        return tuple(jnp.zeros(each.shape, each.dtype) for each in out_type)

    monkeypatch.setattr("jax_triton.triton_call", broken)
    pretend_gpu(7.5)
    jax.clear_caches()
    with pytest.warns(UserWarning, match=fault) as caught:
        assert [jax.jit(draw)(99 * jnp.eye(1, vocab, 3))[0] for vocab in (81, 82)] == [3, 3]
    assert len(caught) == 1 and jd.default_backend().name == "xla"


@pytest.mark.skipif(not HAS_TRITON or ON_HOPPER, reason="needs jax-triton, and is for CPUs")
@pytest.mark.parametrize("capability", [7.5, 8.9])
def test_triton_is_the_default_before_hopper_if_installed(pretend_gpu, monkeypatch, capability):
    monkeypatch.setattr("jax_triton.triton_call", triton_on_cpu.interpret)
    pretend_gpu(capability)
    assert backends._default() == "triton"
    pretend_gpu(capability)
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    assert backends._default() == "xla"
    with pytest.raises(ValueError, match="`triton` extra"):
        draw(jnp.zeros(79), implementation="triton")


@pytest.mark.skipif(not HAS_TRITON or ON_HOPPER, reason="needs jax-triton, and is for CPUs")
@pytest.mark.heavy
@pytest.mark.parametrize("cards", [["75", "89"], slow(["80"])])
def test_triton_kernels_compile_for_turing_ampere_and_ada(cards):
    command = [sys.executable, "-m", "tests.triton_on_cpu", *cards]
    environment = {"TRITON_INTERPRET": "0"}
    lines = subprocess.check_output(command, cwd=ROOT, env=os.environ | environment, text=True)
    assert len(set(lines.splitlines())) == len(cards) * 7


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_forcing_the_kernels_elsewhere_names_the_cause(platform):
    cause = f"compiled for {platform}" if HAS_KERNELS else "need JAX 0.11.2"
    with pytest.raises(ValueError, match=cause):
        lowered(draw, jnp.zeros(5), platform, "mosaic")


@pytest.mark.skipif(ON_HOPPER, reason="the kernels can run")
def test_forcing_the_kernels_eagerly_names_the_cause():
    with pytest.raises(ValueError, match="implementation='mosaic' cannot run"):
        jd.softmax(jnp.zeros(5), implementation="mosaic")


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_xla_sorts_no_vocabulary_and_calls_no_host(platform):
    text = lowered(draw, jnp.zeros((4, 131072)), platform, "xla")
    sorted_widths = re.findall(
        r"top_k.*?tensor<\d+x(\d+)x|\}\) : \(tensor<\d+x(\d+)xi32>\) ->", text
    )
    assert 0 < max(int(a or b) for a, b in sorted_widths) < 131072
    assert "callback" not in text


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernels need JAX 0.11.2")
def test_export_for_several_platforms_works_or_says_what_to_pass(pretend_gpu):
    def export(implementation):
        step = jax.jit(lambda logits: draw(logits, implementation=implementation))
        return jax.export.export(step, platforms=("cpu", "cuda"))(jnp.zeros((2, 80)))

    pretend_gpu(9.0)
    logits = jnp.eye(2, 80, 3) * 99
    assert export("xla").call(logits).tolist() == [3, 4]
    # From JAX 0.12.1 on, each platform's branch is lowered for that platform alone.
    if jax.__version_info__ >= (0, 12, 1):
        exported = export(None)
        assert "mosaic" in exported.mlir_module()
        assert exported.call(logits).tolist() == [3, 4]
    else:
        with pytest.raises(ValueError, match="Pass implementation='xla'"):
            export(None)


def test_export_with_a_symbolic_batch_says_what_to_pass():
    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 80"), jnp.float32)
    with pytest.raises(ValueError, match=r"Pass jax\.export a fixed shape"):
        jax.export.export(jax.jit(draw))(logits)


def test_the_default_back_end_is_named_with_its_reason(pretend_gpu, monkeypatch):
    assert ON_HOPPER or "xla back end: JAX sees no NVIDIA GPU" in str(jd.default_backend())
    pretend_gpu(7.0)
    assert jd.default_backend().name == "xla" and "capability 7.0" in jd.default_backend().reason
    pretend_gpu(9.0)
    assert jd.default_backend().name == ("mosaic" if HAS_KERNELS else "xla")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 1))
    assert jd.default_backend().name == "xla" and "need JAX 0.11.2" in jd.default_backend().reason
