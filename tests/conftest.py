import contextlib
import gc
import os
import sys
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest

# XLA's older CPU emitters compile three times as fast, but users get the default ones, so CI also
# runs a test of each step on those. Workers inherit the choice.
_DEFAULT_EMITTERS = {"--thorough", "--default-emitters"} & set(sys.argv)
if not _DEFAULT_EMITTERS and "PYTEST_XDIST_WORKER" not in os.environ:
    _QUICK = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
    _QUICK += " --xla_cpu_parallel_codegen_split_count=1"  # Workers keep the cores busy anyway.
    os.environ["XLA_FLAGS"] = f"{_QUICK} {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_debug_key_reuse", True)
# Tracing makes many short-lived objects, and the collector would walk all the others each time.
gc.set_threshold(100_000, 20, 100)

from jaxdecode.reductions import backends, noise  # noqa: E402
from tests import guard, triton_on_cpu  # noqa: E402
from tests.backends import HAS_KERNELS, HAS_TRITON, ON_HOPPER, Backend  # noqa: E402

guard.install()

if not ON_HOPPER:
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile(
    "suite",
    deadline=None,
    derandomize=True,
    database=None,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("suite")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not (ON_HOPPER or item.config.getoption("thorough")):
        pytest.skip("a further case of what other tests always check: pass --thorough")
    if item.get_closest_marker("gpu") and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the tests marked slow too")
    parser.addoption(
        "--default-emitters", action="store_true", help="use XLA's default CPU emitters"
    )
    parser.addoption("--triton", action="store_true", help="interpret Triton in every kernel test")


def pytest_configure(config):
    config.addinivalue_line("markers", "default_emitters: CI repeats it with --default-emitters")


def need(name):
    if name != "xla" and not HAS_KERNELS:
        pytest.skip("the kernels need JAX 0.11.2")
    if name == "triton" and not HAS_TRITON:
        pytest.skip("needs jax-triton")
    return name


@pytest.fixture(params=["xla", "mosaic", "triton"])
def backend(request, capfd, monkeypatch):
    """Each back end in turn. Without a Hopper GPU, the kernels are interpreted."""
    interpreted = need(request.param) != "xla" and not ON_HOPPER
    wants_triton = request.config.getoption("triton") or request.node.get_closest_marker("triton")
    if interpreted and request.param == "triton" and not wants_triton:
        pytest.skip("slow to interpret: pass --triton")
    monkeypatch.setattr(guard, "is_interpreting", interpreted)
    with contextlib.ExitStack() as stack:
        if interpreted and request.param == "triton":
            monkeypatch.setattr("jax_triton.triton_call", triton_on_cpu.interpret)
        elif interpreted:
            from jax.experimental.pallas import mosaic_gpu as plgpu

            params = plgpu.InterpretGPUParams(detect_races=True)
            stack.enter_context(plgpu.force_gpu_interpret_mode(params))
        yield Backend(request.param, interpreted)
    assert "RACE DETECTED" not in capfd.readouterr().out  # The interpreter only prints it.


@pytest.fixture(
    params=["xla", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("mosaic", "triton"))]
)
def compiled(request):
    """Each back end that runs at full speed here, for tests too large to interpret."""
    return Backend(need(request.param), interpreted=False)


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(backends, "gpu_generations", lambda: [capability])
        backends._default.cache_clear()
        backends._trial_failure.cache_clear()

    yield pretend
    backends._default.cache_clear()
    backends._trial_failure.cache_clear()
    jax.clear_caches()


@pytest.fixture
def pretend_costs(monkeypatch):
    """`drafts="auto"` takes each size of pass to cost this much more than the last."""

    def pretend(extra):
        def measure(method, state, lengths, run):
            return 1 + extra * np.arange(len(lengths), dtype=np.float32)

        monkeypatch.setattr("jaxdecode.loops.costs._measure", measure)
        monkeypatch.setattr("jaxdecode.loops.costs._measured", {})

    return pretend


@pytest.fixture(params=[0, 2**32 - 1])
def stuck_bits(request, monkeypatch):
    """Makes every random word the smallest, and then the largest."""

    def stuck(high, low, uniform=noise.uniform):
        return uniform(*((word & np.uint32(0)) | np.uint32(request.param) for word in (high, low)))

    monkeypatch.setattr(noise, "uniform", stuck)
    if HAS_TRITON:
        from tests import triton_stuck

        monkeypatch.setattr("pallas_kernels.triton.noise._uniform", triton_stuck.of(request.param))
    return request.param


@pytest.fixture(autouse=True)
def compile_quickly():
    """On a CPU nearly every test would spend more time in LLVM than it earns back."""
    jax.config.update("jax_disable_most_optimizations", not ON_HOPPER)


@pytest.fixture(autouse=True)
def release_programs():
    """Each compiled kernel takes memory maps, and XLA crashes when Linux's 65,530 run out."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture
def compilations():
    """The names of the programs that are lowered for XLA to compile, whatever the model."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event == "/jax/core/compile/jaxpr_to_mlir_module_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
