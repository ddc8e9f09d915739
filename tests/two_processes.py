"""One of two processes that each hold half of the vocabulary: `PORT RANK`."""

import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def main(port, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    import jaxdecode as jd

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


if __name__ == "__main__":
    main(*sys.argv[1:])
