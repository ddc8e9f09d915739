"""One of two processes that each hold half of the logits, and of a model: `PORT RANK FOLDER`."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxdecode as jd


def main(port, rank, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    check_steps()
    check_loops(Path(folder))


def check_steps():
    logits = np.random.default_rng(0).normal(0, 2, (4, 3, 300)).astype(np.float32)

    @jax.jit
    def steps(logits):
        key = jax.random.key(0)
        drafts = jd.sample(key, logits[:, :2], jd.SamplingParams(temperature=0.8))
        verdict = jd.verify_chain(key, drafts, logits[:, :2], logits * 2)
        return drafts, verdict.tokens, jd.beam_step(jd.beam_init(4, 3, 2), logits)[1].tokens

    sharding = NamedSharding(jax.make_mesh((2,), ("vocab",)), P(None, None, "vocab"))
    halves = jax.make_array_from_callback(logits.shape, sharding, logits.__getitem__)
    assert not halves.is_fully_addressable
    jax.tree.map(np.testing.assert_array_equal, steps(halves), steps(logits))


def check_loops(folder):
    key, prompts, options = jax.random.key(0), [[1, 2, 1, 2], [7]], {"max_new_tokens": 6}

    def loops(model):
        slots = jd.slots_init(model, num_slots=2, max_prompt_length=4, **options)
        slots, _ = jd.slots_admit(key, model, slots, 1, prompts[0])
        infos = jd.stream(key, model, prompts, drafter=jd.PromptLookup(), **options)
        streamed = np.hstack([info.tokens for info in infos])
        return (
            [row[row >= 0] for row in streamed],
            jd.beam_search(model, prompts, num_beams=2, **options).tokens,
            jd.slots_step(model, slots, steps=3)[1].tokens,
        )

    model = jd.models.load_model(folder, mesh=jax.make_mesh((1, 2), ("data", "model")))
    assert not any(weight.is_fully_addressable for weight in jax.tree.leaves(model))
    whole = jd.models.load_model(folder)
    jax.tree.map(np.testing.assert_array_equal, loops(model), loops(whole))
    jd.models.save_model(model, folder / "saved")
    saved = jd.models.load_model(folder / "saved")
    jax.tree.map(np.testing.assert_array_equal, saved, whole)


if __name__ == "__main__":
    main(*sys.argv[1:])
