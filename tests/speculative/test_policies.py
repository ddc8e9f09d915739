import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.speculative.controller import Controller


def test_the_table():
    assert jd.draft_length([1, 9, 10, 19, 20, 29, 30, 99], 999).tolist() == [4, 4, 3, 3, 2, 2, 0, 0]
    assert jd.draft_length(8, [40, 39]).tolist() == [4, 0]
    assert jd.TablePolicy(64)(jnp.int32(12), 0.5) == 3


def test_throughput_picks_the_most_tokens_per_second():
    costs = np.random.default_rng(0).uniform(0.05, 0.6, (3, 6)).cumsum(1) + 1
    policy = jd.ThroughputPolicy(costs)
    for requests, rate in [(r, a) for r in (1, 2, 3, 50) for a in (0.0, 0.3, 0.6, 0.8, 0.99)]:
        tokens = (1 - rate ** np.arange(1, 7)) / (1 - rate)
        assert policy(requests, rate) == (tokens / costs[min(requests, 3) - 1]).argmax()


@pytest.mark.parametrize("costs", [[1.0], [1.0, 0.0], [1.0, np.nan], 2.0])
def test_bad_costs_are_named(costs):
    with pytest.raises(ValueError, match="costs"):
        jd.ThroughputPolicy(costs)


def test_the_rate_follows_the_evidence_and_recovers_without_any():
    controller = Controller.of(
        jd.TablePolicy(9), None, (), 9, catches_up=False, in_slots=False, skips_narrow=False
    )
    drafted, after = jnp.array([4, 4, 2, 0]), jax.jit(Controller.after)
    for _ in range(50):
        controller = after(controller, drafted, jnp.array([0, 0, 2, 0]), None)
    assert float(controller.evidence.rate(prior=0.8)) == pytest.approx(2 / 4, abs=0.01)
    for _ in range(1500):
        controller = after(controller, 0 * drafted, 0 * drafted, None)
    assert controller.evidence.rate(prior=0.8) > 0.75
