"""Every route of attention, against a NumPy float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning

import jaxdecode as jd
from jaxdecode.attention import PageTable, Past, Segment, Weighting, attend, attend_to_all, routes
from tests import toys
from tests.backends import HAS_KERNELS, ON_HOPPER

LAYERS, LAYER = 2, 1


def oracle(query, keys, values, offsets, scale, window=None, softcap=None, bias=None, sinks=None):
    """One token's heads, over the keys that its mask allows."""
    if window is not None:
        keys, values, offsets = (part[-offsets < window] for part in (keys, values, offsets))
    keys, values = (part.repeat(len(query) // part.shape[1], 1) for part in (keys, values))
    scores = np.einsum("hd,khd->hk", query, keys) * scale
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if bias is not None:
        reach = bias.shape[1] // 2
        scores += bias[:, offsets.clip(-reach, reach) + reach]
    if sinks is not None:
        scores, values = np.c_[scores, sinks], np.concatenate([values, 0 * values[:1]])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), values)


def wide(array):
    return np.asarray(array).astype(np.float64)


def paged(segment, size, common):
    """The same entries, in pages that lie shuffled in one pool. All share the first few."""
    rows, layers, groups, entries, _ = segment.keys.shape
    order = np.random.default_rng(0).permutation(rows * entries // size)

    def pool(array):
        pages = np.moveaxis(array, 0, 2).reshape(layers, groups, len(order), size, -1)
        return pages[:, :, order].reshape(1, layers, groups, rows * entries, -1)

    table = np.argsort(order).reshape(rows, -1).astype(np.int32)
    table[np.arange(0, entries, size) >= segment.lengths[:, None]] = -1
    table[:, : common // size] = table[0, : common // size]
    table = PageTable(table, size, has_common_prefix=common > 0)
    return Segment(pool(segment.keys), pool(segment.values), *segment[2:4], table)


def make(
    dtype,
    lengths,
    entries,
    new,
    *,
    prompts=None,
    tree=False,
    heads=4,
    groups=2,
    size=64,
    page=None,
    common=0,
    ring=None,
    **how,
):
    """The operands of `attend`, with NaN in every empty entry, and what it must give."""
    rng, rows = np.random.default_rng(0), len(lengths)

    def normal(*shape):
        return rng.normal(size=shape).astype(dtype)

    def segment(lengths, entries, starts):
        parts = normal(2, len(lengths), LAYERS, groups, entries, size)
        parts[..., :common, :] = parts[:, :1, ..., :common, :]
        for row, length in enumerate(lengths):
            parts[:, row, :, :, length:] = np.nan
        return Segment(parts[0], parts[1], np.int32(lengths), np.int32(starts))

    batch = rows if prompts is None else len(prompts)
    shared = prompts and segment(prompts, 192, [0] * batch)
    starts = np.repeat(prompts or [0] * batch, rows // batch)
    own = segment(lengths, entries, starts) if entries else None
    depths, mask = (
        np.tile(np.arange(new), (rows, 1)),
        np.tile(np.tri(new, dtype=bool), (rows, 1, 1)),
    )
    if tree:
        trees = [jd.Tree.from_choices(toys.random_choices(new, row, 5, 4)) for row in range(rows)]
        depths, mask = (np.stack([getattr(t, name) for t in trees]) for name in ("depths", "mask"))
    positions = np.int32((starts + lengths)[:, None] + depths)
    query, key, value = (normal(rows, new, count, size) for count in (heads, groups, groups))
    expected = np.zeros(query.shape)
    for row in range(rows):
        before = [
            [wide(part[at, LAYER, :, : each.lengths[at]]).swapaxes(0, 1) for part in each[:2]]
            for each, at in ((shared, row * batch // rows), (own, row))
            if each
        ]
        for i, seen in enumerate(mask[row]):
            keys, values = (
                np.concatenate([*(pair[j] for pair in before), wide(part[row, seen])])
                for j, part in enumerate((key, value))
            )
            places = np.r_[np.arange(starts[row] + lengths[row]), positions[row, seen]]
            offsets = places - positions[row, i]
            expected[row, i] = oracle(wide(query[row, i]), keys, values, offsets, 0.2, **how)
    operands = [part.reshape(batch, -1, *part.shape[2:]) for part in (query, key, value)]
    if page:  # Beams page only their prompt.
        in_pages = paged(shared or own, page, common)
        own, shared = (own, in_pages) if shared else (in_pages, None)
    if ring:  # Each entry holds the latest token that falls on it.
        last = np.int32(lengths)[:, None] - 1
        held = np.maximum(last - (last - np.arange(ring)) % ring, np.arange(ring))
        keys, values = (np.take_along_axis(x, held[:, None, None, :, None], 3) for x in own[:2])
        own = own._replace(keys=keys, values=values)
    past = Past(positions, mask if tree else None, own, shared)
    window = how.get("window") and np.int32(how["window"])
    weighting = Weighting(0.2, how.get("softcap"), window, how.get("bias"), how.get("sinks"))
    return (*operands, past, np.int32(LAYER), weighting), expected.reshape(operands[0].shape)


RAGGED = [0, 1, 64, 131, 320]  # An empty cache, the edge of a block, and a full cache.
RING = {"entries": 640, "new": 3, "window": 100, "ring": 192}
BEAMS = {"lengths": [5] * 4, "entries": 64, "new": 1}
COMMON = {"lengths": [128, 131, 320], "entries": 320, "page": 64, "common": 128}
CASES = {
    "one token": {"lengths": RAGGED, "entries": 320, "new": 1},
    "chain": {"lengths": RAGGED, "entries": 320, "new": 5, "softcap": 2.0},
    "tree": {"lengths": [0, 70, 128], "entries": 128, "new": 40, "tree": True},
    "tree of odd heads": {"lengths": [70], "entries": 128, "new": 32, "tree": True, "heads": 6},
    "odd heads in a window": {"lengths": [70], "entries": 128, "new": 25, "heads": 10, "window": 9},
    "tokens across tiles": {"lengths": [70], "entries": 128, "new": 42, "tree": True, "heads": 6},
    "window": {"lengths": RAGGED, "entries": 320, "new": 3, "window": 70},
    "tree in a window": {"lengths": [9, 200], "entries": 256, "new": 12, "tree": True, "window": 3},
    "beams": {"lengths": [5, 5, 5, 0, 0, 0], "entries": 64, "new": 1, "prompts": [192, 3]},
    "beams in a window": {
        "lengths": [5, 5],
        "entries": 64,
        "new": 1,
        "prompts": [150],
        "window": 20,
    },
    "long": {"lengths": [1100], "entries": 1280, "new": 2, "heads": 3, "groups": 1, "size": 128},
    "pages": {"lengths": RAGGED, "entries": 320, "new": 1, "page": 64},
    "pages in a window": {"lengths": RAGGED, "entries": 320, "new": 64, "window": 70, "page": 64},
    "beams on pages": BEAMS | {"prompts": [192, 3], "page": 64},
    "a common prefix": COMMON | {"new": 2, "window": 150},
    "beams with a common prefix": BEAMS | {"prompts": [192, 70], "page": 64, "common": 64},
    "sinks": {"lengths": RAGGED, "entries": 320, "new": 2, "sinks": np.float32([3, -1, 0, 6])},
    "a ring": RING | {"lengths": [5, 192, 193, 500, 640]},
    "long chain": {"lengths": [100, 7], "entries": 128, "new": 150},
    "wide heads": {"lengths": [70, 7], "entries": 128, "new": 16, "size": 256, "window": 50},
    "wide heads in a tree": {"lengths": [70], "entries": 128, "new": 64, "size": 256, "tree": True},
    "prompt": {"lengths": [0, 0], "entries": 0, "new": 37},
    "prompt with wide heads": {"lengths": [0], "entries": 0, "new": 70, "size": 256},
    "long prompt": {"lengths": [0], "entries": 0, "new": 1101, "size": 16},
    "prompt in a window": {"lengths": [0], "entries": 0, "new": 501, "size": 16, "window": 130},
}
BIAS = np.random.default_rng(1).normal(size=(4, 19)).astype("f4")
BIASED = {
    "bias": {"lengths": RAGGED, "entries": 320, "new": 6, "tree": True, "bias": BIAS},
    "prompt with a bias": {"lengths": [0], "entries": 0, "new": 389, "size": 8, "bias": BIAS},
}


@pytest.mark.parametrize("name", CASES | BIASED)
def test_xla(name):
    operands, expected = make(np.float32, **(CASES | BIASED)[name])
    np.testing.assert_allclose(attend(*operands, implementation="xla"), expected, atol=2e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", CASES)
def test_the_kernel_and_cudnn(name, dtype):
    operands, expected = make(dtype, **CASES[name])
    if name != "prompt in a window":
        route = "mosaic_gpu" if CASES[name]["entries"] else "cudnn"
        assert route in jax.jit(attend).lower(*operands).as_text()
    for implementation in (None, "xla"):
        found = wide(attend(*operands, implementation=implementation))
        np.testing.assert_allclose(found, expected, atol=0.03 if dtype == jnp.bfloat16 else 0.004)


@pytest.mark.skipif(not HAS_KERNELS or ON_HOPPER, reason="needs JAX 0.11.2, and a GPU runs it")
@pytest.mark.parametrize(
    "name",
    ["one token", "tree in a window", "tree of odd heads", "beams", "long", "pages", "a ring"],
)
def test_the_kernel_interpreted(name, capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    operands, expected = make(jnp.bfloat16, **CASES[name])
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        found = wide(attend(*operands, implementation="mosaic"))
    np.testing.assert_allclose(found, expected, atol=0.03)
    assert "RACE DETECTED" not in capfd.readouterr().out


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernel needs JAX 0.11.2")
@pytest.mark.parametrize(
    "name", ["chain", "tree", "beams in a window", "long", "pages in a window"]
)
def test_the_kernel_lowers_for_cuda(name):
    operands, _ = make(jnp.bfloat16, **CASES[name])
    traced = attend.trace(*operands, implementation="mosaic")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernel needs JAX 0.11.2")
@pytest.mark.parametrize(("size", "new"), [(64, 128), (128, 128), (256, 16), (256, 17), (256, 128)])
def test_each_head_size_fits_in_shared_memory_at_its_limit_and_past_it(size, new):
    operands, _ = make(
        jnp.bfloat16, [3], entries=64, new=new, size=size, heads=2, groups=1, window=9
    )
    traced = attend.trace(*operands, implementation="mosaic")
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_cudnn_never_gets_a_single_key(pretend_gpu):
    pretend_gpu(8.0)
    for new, route in [(1, None), (2, routes._prompt_in_cudnn)]:
        query, _, value, past, _, weighting = make(jnp.bfloat16, [0], entries=0, new=new)[0]
        operands = {"query": query, "value": value, "past": past, "weighting": weighting}
        assert routes._gpu_route(operands, implementation=None) is route


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernel needs JAX 0.11.2")
def test_beside_a_gpu_a_cpu_an_export_and_vmap_get_xla(pretend_gpu):
    pretend_gpu(9)
    jax.clear_caches()
    operands, expected = make(jnp.bfloat16, **CASES["chain"])
    assert "mosaic_gpu" in attend.trace(*operands).lower(lowering_platforms=("cuda",)).as_text()
    run = jax.jit(lambda query: attend(query, *operands[1:]))
    assert "mosaic_gpu" not in jax.export.export(run, platforms=["cuda"])(operands[0]).mlir_module()
    for found in (run(operands[0]), jax.vmap(run)(operands[0][None])[0]):
        np.testing.assert_allclose(wide(found), expected, atol=0.03)


def test_a_gpu_after_hopper_gets_xla(pretend_gpu, monkeypatch):
    monkeypatch.setattr(
        routes.backends, "default_backend", lambda: routes.backends.Backend("mosaic", "")
    )
    pretend_gpu(10.0)
    jax.clear_caches()
    traced = attend.trace(*make(jnp.bfloat16, **CASES["chain"])[0])
    assert "mosaic_gpu" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(not HAS_KERNELS, reason="the kernel needs JAX 0.11.2")
def test_the_kernel_lowers_under_shard_map(pretend_gpu):
    pretend_gpu(9)
    jax.clear_caches()
    (query, *rest), _ = make(jnp.bfloat16, **CASES["chain"])
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    each = jax.shard_map(
        lambda query: attend(query[0], *rest)[None],
        mesh=mesh,
        in_specs=jax.P("data"),
        out_specs=jax.P("data"),
    )
    traced = jax.jit(each).trace(np.stack([query, query]))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_route_that_partitions_itself_as_cudnn_does_lowers(pretend_gpu, monkeypatch):
    doubled = custom_partitioning(lambda query: 2 * query)
    doubled.def_partition(partition=None, sharding_rule="b n h d -> b n h d")
    monkeypatch.setattr(routes, "_gpu_route", lambda *_: lambda query, **_: doubled(query))
    jax.clear_caches()
    operands, _ = make(jnp.bfloat16, **CASES["prompt"])
    lowered = attend.trace(*operands).lower(lowering_platforms=("cuda",))
    assert "multiply" in lowered.as_text() and "dot_general" not in lowered.as_text()


def test_an_encoder_sees_all_of_its_row_and_no_padding():
    rng, lengths = np.random.default_rng(0), np.int32([300, 2])
    query, keys, values = rng.normal(size=(3, 2, 300, 4, 8)).astype("f4")
    keys[1, 2:] = values[1, 2:] = np.nan
    weighting = Weighting(scale=1.0, bias=BIAS)
    found = attend_to_all(query, keys.swapaxes(1, 2), values.swapaxes(1, 2), lengths, weighting)
    for row, i in [(0, 0), (0, 150), (0, 299), (1, 1)]:
        seen = [wide(part[row, : lengths[row]]) for part in (keys, values)]
        expected = oracle(wide(query[row, i]), *seen, np.arange(lengths[row]) - i, 1.0, bias=BIAS)
        np.testing.assert_allclose(found[row, i], expected, atol=2e-5)


def test_the_gradient_is_that_of_plain_attention():
    query, key, value = np.random.default_rng(0).normal(size=(3, 1, 300, 2, 8)).astype("f4")
    past = Past(np.arange(300, dtype="i4")[None], None, None, None)

    def ours(*heads):
        return jnp.sin(attend(*heads, past, np.int32(0), Weighting(0.3))).sum()

    def plain(*heads):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return jnp.sin(jax.nn.dot_product_attention(*heads, scale=0.3, is_causal=True)).sum()

    found, expected = (jax.grad(f, (0, 1, 2))(query, key, value) for f in (ours, plain))
    np.testing.assert_allclose(found, expected, atol=1e-4)
