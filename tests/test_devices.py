"""Sharded logits, on eight CPU devices and on two processes."""

import math
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import folders, rows
from tests.meshes import mesh_of, place
from tests.processors import oracle
from tests.test_package import ROOT

KEY, BATCH = jax.random.key(0), 8
KINDS = ["peaked", "wide", "tied", "flat", "masked", "ascending", "infinite", "wide"]
PARAMS = jd.SamplingParams(
    temperature=[1, 1, 0.7, 1, 0, 2, 1, 1],
    top_k=[50, 0, 7, 5000, 0, 0, 3, 0],
    top_p=[0.9, 0.9, 1, 0.5, 1, 0.01, 0.9, 1],
)
TREE = jd.Tree.from_choices([[0], [1]])


def logits_of(vocab, positions=None):
    made = [np.array(rows.make(KINDS, vocab, jnp.bfloat16, seed)) for seed in range(positions or 1)]
    made[0][-1, vocab // 2] = np.nan
    return np.stack(made, 1) if positions else made[0]


def draw(logits, **options):
    return jd.sample(KEY, logits, PARAMS, **options)


def score(logits, **options):
    drawn = jd.sample_with_logprobs(KEY, logits, PARAMS, max_kept=4, **options)
    return drawn, jd.logprobs(logits, drawn.token, top_n=3, **options)


def search(logits, **options):
    state, _ = jd.beam_step(jd.beam_init(BATCH, 3, 4), logits, **options)
    state, info = jd.beam_step(state, logits, jd.BeamParams(eos=5), **options)
    return info, jd.beam_finalize(state)


def verify(logits, **options):
    drafts = jd.sample(KEY, logits[:, :2], **options)
    return jd.verify_chain(KEY, drafts, logits[:, :2], logits * 1.5, PARAMS, **options)


def verify_tree(logits, **options):
    drafts = jd.scatter_drafts(jd.sample_distinct(KEY, logits[:, :1], 2, **options), TREE)
    return [
        jd.verify_tree(KEY, drafts, side, logits * 0.9, TREE, **options) for side in (None, logits)
    ]


def process(logits, **options):
    history = jd.history_init(np.arange(BATCH * 90).reshape(BATCH, 90) % 41 * 23, 0)
    processors = [jd.Penalties(repetition=np.arange(BATCH) + 1), jd.NoRepeatNgram(2)]
    processors.append(jd.Guidance(1.5, negative_logits=logits * 0.5))
    bitmask = oracle.pack(np.random.default_rng(0).random((BATCH, 1000)) < 0.7)
    processed = jd.process(logits, processors, history, bitmask=bitmask, **options)
    more = {"top_n_sigma": 3, "typical_p": 0.9, "eta": 1e-3, "xtc_probability": 0.5}
    return jd.softmax(processed, jd.SamplingParams(**more), **options)


def assert_same(found, expected):
    for a, b in zip(*map(jax.tree.leaves, jax.device_get((found, expected))), strict=True):
        np.testing.assert_allclose(
            *(np.asarray(x, np.float64) for x in (a, b)), atol=2e-5, rtol=1e-5
        )


def collective_sizes(compiled):
    kinds = (
        "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter|collective-broadcast"
    )
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", compiled.as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    return [math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes]


@pytest.mark.parametrize(("step", "positions"), [(draw, None), (search, 3), (verify, 3)])
def test_a_vocabulary_split_off_the_blocks_is_never_gathered(step, positions):
    logits = logits_of(128_256, positions)
    sharded = place(logits, mesh_of(1, 8))
    compiled = jax.jit(step).lower(sharded).compile()
    assert_same(compiled(sharded), jax.jit(step)(logits))
    # No collective moves even one device's share of the logits, or a quarter of it.
    assert 0 < max(collective_sizes(compiled)) < logits.size / 8 / 4


@pytest.mark.parametrize(("step", "positions"), [(draw, None), (search, 3), (verify, 3)])
def test_a_sharded_batch_needs_no_communication(step, positions):
    logits = logits_of(60, positions)
    sharded = place(logits, mesh_of(8, 1))
    compiled = jax.jit(step).lower(sharded).compile()
    assert_same(compiled(sharded), jax.jit(step)(logits))
    assert collective_sizes(compiled) == []


@pytest.mark.parametrize(("step", "positions"), [(score, None), (verify_tree, 3), (process, None)])
def test_both_axes_at_once_with_padding(step, positions):
    logits, run = logits_of(1000, positions), jax.jit(lambda logits: step(logits, vocab_size=700))
    assert_same(run(place(logits, mesh_of(2, 4))), run(logits))


def test_automatic_axes_a_callers_shard_map_and_gradients():
    logits, mesh = logits_of(40), mesh_of(2, 4, AxisType.Auto)
    keys, tokens = jax.random.split(jax.random.key(0), BATCH), np.arange(BATCH) * 5
    expected = jd.sample(keys, logits)
    keys = jax.device_put(keys, NamedSharding(mesh, P()))
    assert_same(jd.sample(keys, place(logits, mesh)), expected)
    named = jax.jit(lambda keys, logits: jd.sample(keys, logits, axis_name="vocab"))
    assert_same(named(keys, place(logits, mesh)), expected)
    specs = {"in_specs": (P("batch"), P("batch", "vocab")), "out_specs": P("batch")}
    assert_same(jax.jit(jax.shard_map(named, mesh=mesh, **specs))(keys, logits), expected)
    with pytest.raises(ValueError, match="axis_name='vocab' is not an axis"):
        named(keys, logits)

    wide, mesh = logits[:6].astype(np.float32), mesh_of(2, 4)
    gradient = jax.jit(jax.grad(lambda logits: jd.logprobs(logits, tokens[:6]).value.sum()))
    with jax.set_mesh(mesh):
        found = gradient(place(wide, mesh))
    assert_same(found, gradient(wide))


def test_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.two_processes", str(port)]
    folder = folders.write(tmp_path)
    workers = [subprocess.Popen([*command, str(rank), folder], cwd=ROOT) for rank in range(2)]
    try:
        assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
