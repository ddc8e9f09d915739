import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import toys

KEY, PROMPTS = jax.random.key(0), [[1, 2, 0], [2], [0, 0]]
TARGET = toys.TreeTrigram(jnp.asarray(toys.random_table(3, spread=1.0)))
DRAFTERS = {
    "none": None,
    "lookup": jd.PromptLookup(),
    "medusa": jd.MedusaDrafter(toys.random_heads(9, 3), jd.Tree.from_choices([[0], [1], [0, 0]])),
}


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_stream_has_the_tokens_of_the_whole_loop(name):
    drafter = DRAFTERS[name]
    model = TARGET if name == "medusa" else toys.trigram(TARGET.table)
    options = {
        "max_new_tokens": 90,
        "budget": [90, 7, 0],
        "processors": [jd.Penalties(frequency=0.1)],
    }
    if drafter is None:
        whole = jd.generate(KEY, model, PROMPTS, **options)
    else:
        whole = jd.speculative_generate(KEY, model, drafter, PROMPTS, **options)
    for steps in (None, 1, 5):
        infos = list(jd.stream(KEY, model, PROMPTS, drafter=drafter, steps=steps, **options))
        tokens, logprobs = (
            np.hstack([getattr(i, part) for i in infos]) for part in ("tokens", "logprobs")
        )
        for row, length in enumerate(whole.lengths.tolist()):
            kept = tokens[row] >= 0
            assert tokens[row, kept].tolist() == whole.tokens[row, :length].tolist()
            np.testing.assert_allclose(logprobs[row, kept], whole.logprobs[row, :length], atol=1e-5)
        assert [info.done.all() for info in infos] == [False] * (len(infos) - 1) + [True]
        np.testing.assert_array_equal(infos[-1].finish_reason, whole.finish_reason)
        np.testing.assert_array_equal(infos[-1].target_calls, whole.target_calls)


def test_the_device_works_one_call_ahead_and_stops_when_the_reader_does():
    passes = []

    def step(_, token, position, cache):
        jax.debug.callback(lambda position: passes.append(int(position)), position)
        return jnp.zeros(3), cache

    infos = jd.stream(KEY, jd.from_step(step), [[0]], max_new_tokens=100, steps=4)
    next(infos)
    deadline = time.monotonic() + 30
    while len(passes) < 5 and time.monotonic() < deadline:
        time.sleep(0.01)
    infos.close()
    assert sorted(passes) == [0, 1, 2, 3, 4]
    assert not any(thread.name.startswith("jaxdecode") for thread in threading.enumerate())


def test_bad_arguments_are_refused_at_the_call():
    for options, message in [({"drafts": 2}, "Pass drafter="), ({"steps": 0}, "steps must be")]:
        with pytest.raises(ValueError, match=message):
            jd.stream(KEY, TARGET, PROMPTS, max_new_tokens=2, **options)
