"""Drafters from outside the package."""

import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import decoders, eagles
from tests.decoders import GREEDY, KEY, PROMPTS, VOCAB, WIDTH

WEIGHTS = decoders.weights()
MODEL = jd.from_decoder(eagles.tapped, WEIGHTS, head=decoders.head)
COUNTER = jd.from_step(lambda _, token, place, cache: (100 * jnp.eye(9)[(token + 1) % 9], cache))


def drafter_of_the_docs():
    page = (Path(__file__).parents[2] / "docs/own-drafters.md").read_text()
    [code] = [each for each in re.findall(r"```python\n(.*?)```", page, re.S) if "class " in each]
    exec(code, names := {})
    return names["Neighbours"]


@pytest.mark.parametrize("driver", ["whole", "slots"])
def test_it_reads_hidden_states_and_drafts_a_tree_under_auto(pretend_costs, driver):
    pretend_costs(0.02)
    drafter = drafter_of_the_docs()(jd.DynamicTree(4, depth=2))
    sizes, after = {"max_new_tokens": 36}, decoders.next_logits(decoders.full_pass(WEIGHTS))
    if driver == "whole":
        output = jd.speculative_generate(
            KEY, MODEL, drafter, PROMPTS, GREEDY, drafts="auto", **sizes
        )
        output = jax.tree.map(lambda leaf: leaf[0], output)
    else:
        sizes |= {"num_slots": 2, "max_prompt_length": 40}
        slots = jd.slots_init(MODEL, GREEDY, drafter=drafter, drafts="auto", **sizes)
        slots, _ = jd.slots_admit(KEY, MODEL, slots, 1, PROMPTS[0], drafter=drafter)
        while not slots.finished.any():
            slots, _ = jd.slots_step(MODEL, slots, [1], drafter=drafter)
        output = jd.slots_release(slots, 1)[1]
    assert output.tokens.tolist() == decoders.greedy(after, PROMPTS[0], 36)
    assert output.accepted[0] >= 3 and output.target_calls < 33


class Recorder(NamedTuple):
    """It drafts the right token and a wrong one, and keeps all that it is told."""

    answers: jax.Array
    spec = jd.DrafterSpec(taps=(1, -1), lengths=(2,))

    def init(self, prompts, max_new_tokens, hidden):
        room = (0, 0), (0, max_new_tokens)
        hidden = jnp.pad(hidden, (*room, (0, 0)))
        return jnp.pad(prompts, room, constant_values=-1), hidden

    def observe(self, state, tokens, hidden):
        rows, places = jnp.indices(tokens.shape, jnp.int32)
        places += (state[0] >= 0).sum(1, keepdims=True, dtype=jnp.int32)
        return state[0].at[rows, places].set(tokens), state[1].at[rows, places].set(hidden)

    def propose(self, state, request):
        right = jnp.take_along_axis(self.answers, request.lengths[:, None], axis=1, mode="clip")
        return jd.Draft(jnp.pad(right, ((0, 0), (0, 1)))), state


def test_it_is_told_each_kept_token_with_the_hidden_states_that_it_asked_for():
    answers = jd.generate(KEY, MODEL, PROMPTS, GREEDY, max_new_tokens=12).tokens
    drafter = Recorder(answers)
    state, info = jd.speculative_init(
        KEY, MODEL, drafter, PROMPTS, GREEDY, max_new_tokens=12, drafts=2
    )
    while not info.done.all():
        state, info = jd.speculative_step(MODEL, drafter, state)
    assert state.output.accepted[:, 0].min() >= 4
    for prompt, answer, tokens, hidden in zip(
        PROMPTS, answers.tolist(), *state._drafter, strict=True
    ):
        text = [*prompt, *answer[:-1]]
        assert tokens[tokens >= 0].tolist() == text
        states = [(WEIGHTS["tokens"][np.array(text)] + WEIGHTS["places"][: len(text)])[None]]
        for i in range(decoders.LAYERS):
            layer = {name: leaf[i] for name, leaf in WEIGHTS["layers"].items()}
            states.append(decoders.layer(states[-1], layer, decoders.plain_attention))
        wanted = np.concatenate([states[1][0], states[-1][0]], axis=1)
        np.testing.assert_allclose(hidden[: len(text)], wanted, atol=1e-4)


class Honest(NamedTuple):
    """It is right after an even token, and says so. Its state has a table that all rows share."""

    spec = jd.DrafterSpec(lengths=(2, 5), gives_chances=True)

    def init(self, prompts, max_new_tokens):
        return (jnp.arange(9, dtype=jnp.int32) + 1) % 9

    def propose(self, table, request):
        newest = jnp.take_along_axis(request.tokens, request.lengths[:, None] - 1, axis=1)
        is_right = jnp.broadcast_to(newest % 2 == 0, (len(newest), request.max_drafts))
        tokens = table[
            (newest + jnp.arange(request.max_drafts, dtype=jnp.int32)[None]) % len(table)
        ]
        return jd.Draft(jnp.where(is_right, tokens, newest), chances=is_right.astype(float)), table


def test_auto_goes_by_its_chances_and_its_lengths(pretend_costs):
    pretend_costs(0.3)
    sizes = {"num_slots": 3, "max_prompt_length": 1, "max_new_tokens": 40}
    slots = jd.slots_init(COUNTER, drafter=Honest(), drafts="auto", **sizes)
    slots, _ = jd.slots_admit(KEY, COUNTER, slots, 2, [0], drafter=Honest())
    while not slots.finished.any():
        slots, _ = jd.slots_step(COUNTER, slots, np.array([2]), drafter=Honest())
    output = jd.slots_release(slots, 2)[1]
    assert output.tokens.tolist() == [(1 + i) % 9 for i in range(40)]
    assert output.drafted.shape == (5,) and output.drafted[4] > 2
    assert (output.accepted == output.drafted).all() and output.drafted[0] < output.target_calls


class Silent(NamedTuple):
    def init(self, prompts, max_new_tokens):
        return None

    def propose(self, state, request):
        return jd.Draft(jnp.full((len(request.counts), request.max_drafts), -1, jnp.int32)), None


@pytest.mark.parametrize(
    "drafts", ["auto", jd.ThroughputPolicy([1, 1.1, 1.2])], ids=["auto", "costs"]
)
def test_a_step_in_which_it_finds_nothing_is_a_plain_one(pretend_costs, monkeypatch, drafts):
    pretend_costs(0.01)
    monkeypatch.setattr("tests.guard.is_interpreting", True)  # The callback runs on the host.
    read = []

    def step(_, token, position, cache):
        jax.debug.callback(read.append, position)
        return jnp.zeros(3), cache

    model = jd.from_step(step)
    jd.speculative_generate(
        KEY, model, Silent(), [[0]], max_new_tokens=9, drafts=drafts
    ).tokens.tolist()
    jax.effects_barrier()
    assert sorted(map(int, read)) == list(range(9))


def test_what_it_gets_wrong_is_named():
    class Sampled(Honest):
        def propose(self, table, request):
            draft, _ = super().propose(table, request)
            return jd.Draft(draft.tokens, jnp.zeros((1, 4, 9)), chances=draft.chances), table

    class TooDeep(Recorder):
        spec = jd.DrafterSpec(taps=(7,))

    with pytest.raises(ValueError, match=r"With gives_chances.* no logits"):
        jd.speculative_generate(KEY, COUNTER, Sampled(), [[0]], max_new_tokens=3)
    with pytest.raises(ValueError, match="layer 7, and the model marks only 3"):
        jd.speculative_generate(
            KEY, MODEL, TooDeep(jnp.zeros((VOCAB, WIDTH))), [[0]], max_new_tokens=3
        )
    with pytest.raises(TypeError, match="needs a `extend_tree` method"):
        jd.speculative_generate(KEY, COUNTER, Recorder(jnp.zeros(1)), [[0]], max_new_tokens=3)
    with pytest.raises(TypeError, match="taps must be a tuple"):
        jd.DrafterSpec(taps=2)
    with pytest.raises(ValueError, match="lengths must rise"):
        jd.DrafterSpec(lengths=(3, 1))
