"""What a caller gets without asking: a model's own EOS, and noise that differs by row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdecode as jd
from tests import folders, toys
from tests.decoders import GREEDY, KEY
from tests.references import text

SIZES = {"max_new_tokens": 5}


def whole(model, **eos):
    return jd.generate(KEY, model, [[1]], GREEDY, **SIZES, **eos).tokens[0]


def searched(model, **eos):
    params = jd.BeamParams(**eos) if eos else None
    return jd.beam_search(model, [[1]], params, num_beams=1, **SIZES).tokens[0, 0]


def speculated(model, **eos):
    drafter = jd.PromptLookup()
    return jd.speculative_generate(KEY, model, drafter, [[1]], GREEDY, **SIZES, **eos).tokens[0]


def streamed(model, **eos):
    return np.hstack(
        [info.tokens[0] for info in jd.stream(KEY, model, [[1]], GREEDY, **SIZES, **eos)]
    )


def in_a_slot(model, **eos):
    slots = jd.slots_init(model, GREEDY, num_slots=1, max_prompt_length=1, **SIZES)
    slots, _ = jd.slots_admit(KEY, model, slots, 0, [1], **eos)
    return jd.slots_release(jd.slots_step(model, slots, steps=4)[0], 0)[1].tokens


def searched_in_a_slot(model, **eos):
    slots = jd.slots_init(model, num_beams=1, num_slots=1, max_prompt_length=1, **SIZES)
    slots, _ = jd.slots_admit(None, model, slots, 0, [1], jd.BeamParams(**eos))
    return jd.slots_release(jd.slots_step(model, slots, steps=4)[0], 0)[1].tokens[0]


@pytest.mark.parametrize(
    "loop", [whole, searched, speculated, streamed, in_a_slot, searched_in_a_slot]
)
def test_a_loaded_model_stops_at_its_own_eos(tmp_path, loop):
    model = jd.models.load_model(folders.write_speaker(tmp_path, ["<s>", "a", "</s>", "b", "<s>"]))
    a, b = (text.llama2_tokenizer()["model"]["vocab"][piece] for piece in "ab")
    for eos, expected in [({}, [a, 2]), ({"eos": []}, [a, 2, b, 1, a]), ({"eos": b}, [a, 2, b])]:
        assert [token for token in loop(model, **eos).tolist() if token >= 0] == expected


@pytest.mark.parametrize(
    "draw",
    [
        lambda key, rows: jd.sample(key, jnp.zeros((len(rows), 99)) * rows.astype("f4")),
        lambda key, rows: (
            jd.generate(
                key,
                toys.trigram(toys.random_table(9)),
                rows,
                budget=1 + rows[:, 0],
                max_new_tokens=2,
            ).tokens
        ),
    ],
    ids=["step", "loop"],
)
def test_devices_with_different_rows_cannot_share_a_key(draw):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], ("batch",)), np.ones((4, 1), np.int32)
    keys = jax.random.split(jax.random.key(0), 4)

    def sharded(key, spec):
        specs = {"in_specs": (spec, P("batch")), "out_specs": P("batch")}
        return jax.jit(jax.shard_map(draw, mesh=mesh, **specs))(key, rows)

    for shared in (jax.random.key(0), keys[:2]):
        with pytest.raises(ValueError, match=r"key is the same on every device of .* 'batch'"):
            sharded(shared, P())
    np.testing.assert_array_equal(
        sharded(jax.random.clone(keys), P("batch")), jax.jit(draw)(keys, rows)
    )


def test_each_hypothesis_says_why_it_ended():
    """Tokens 0 and 1 are all that is allowed. 0 is the EOS, and 1, 1 stops the second request."""
    logits = jnp.log(jnp.array([[[0.4, 0.6, 0.0]] * 4] * 2))
    params, stops = jd.BeamParams(eos=0), [jd.StopSequences([[[2, 2]], [[1, 1]]])]
    state, history = jd.beam_init(2, 4, 2), jd.history_init([[2], [2]], 2)
    reasons = []
    for _ in range(2):
        state, info = jd.beam_step(state, logits, params, processors=stops, history=history)
        history = history.reorder(info.parents).append(info.tokens)
        found = jd.beam_finalize(state, params).finish_reason.tolist()
        reasons += [[jd.FinishReason(each).name for each in row] for row in found]
    assert reasons[0] == reasons[1] == ["RUNNING", "EOS", "INVALID", "INVALID"]
    assert reasons[2:] == [["LENGTH", "EOS", "EOS", "INVALID"], ["STOP", "EOS", "EOS", "INVALID"]]
    state = jd.beam_init(2, 4, 2, pool=False)
    for _ in range(2):
        state, _ = jd.beam_step(state, logits, params)
    assert jd.beam_finalize(state, params).finish_reason[0].tolist() == [2, 1, 1, 3]


@pytest.mark.parametrize(
    "processor", [jd.Penalties(repetition=2), jd.NoRepeatNgram(2), jd.LogitBias({(1, 2): 5.0})]
)
def test_a_history_that_ran_out_of_room_makes_its_row_invalid(processor):
    history = jd.history_init([[0], [0]], 1).append([1, 1]).append([-1, 2]).append([-1, -1])
    tokens = jd.sample(KEY, jnp.zeros((2, 64)), processors=[processor], history=history)
    assert (tokens >= 0).tolist() == [True, False]


def test_a_proposal_that_is_out_of_date_changes_no_token():
    model, drafter = toys.trigram(toys.random_table(3)), jd.PromptLookup()
    given = [[0, 1, 2, 0, 1, 2, 1, 1]], jd.SamplingParams()
    state, _ = jd.speculative_init(KEY, model, drafter, *given, max_new_tokens=12)
    proposal = jd.speculative_propose(drafter, state)
    while not state.done.all():
        state, _ = jd.speculative_step(model, drafter, state, proposal=proposal)
    expected = jd.generate(KEY, model, *given, max_new_tokens=12)
    np.testing.assert_allclose(state.output.logprobs, expected.logprobs, atol=1e-5)
