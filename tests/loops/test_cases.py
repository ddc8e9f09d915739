"""Inputs on which a loop could give a wrong answer, or a misleading error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import toys

KEY, GREEDY = jax.random.key(0), jd.SamplingParams(temperature=0)
INVALID = jd.FinishReason.INVALID.value


def count_step(table, token, position, total):
    """Like a Transformer, it reads an id past its table as NaN, and keeps that in its cache."""
    total = total + 0 * jnp.take(table, token, axis=0, mode="fill").sum()
    return table[token] + total, total


def counter(vocab, successors):
    table = 50 * jax.nn.one_hot(jnp.array(successors), vocab)
    options = {"init_cache": lambda *_: jnp.float32(0), "rewind": lambda total, count: total}
    return jd.from_step(count_step, table, **options)


@pytest.mark.parametrize("prompt", [[3], [4, 0]])
def test_drafting_recovers_from_an_id_that_the_draft_model_lacks(prompt):
    target, draft = counter(5, [1, 2, 0, 4, 1]), counter(4, [1, 2, 0, 0])
    output = jd.speculative_generate(
        KEY, target, jd.ModelDrafter(draft), [prompt], max_new_tokens=11
    )
    assert output.target_calls[0] == 2 and output.acceptance_rate == 1


def test_a_request_that_is_too_long_is_told_in_the_users_numbers():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA | {"max_position_embeddings": 32})
    with pytest.raises(ValueError, match="32 tokens, counting padding"):
        jd.generate(KEY, model, [[1, 2] + [-1] * 30], max_new_tokens=4)
    with pytest.raises(ValueError, match=r"max_new_tokens=20 and 5 places for drafts"):
        jd.speculative_generate(KEY, model, jd.PromptLookup(), [[1] * 12], max_new_tokens=20)


def test_an_id_below_minus_one_on_the_device_makes_its_row_invalid():
    model, prompts = toys.trigram(toys.random_table(4)), jnp.array([[1, -5], [1, -1]])
    guidance = jd.Guidance(2.0, negative_prompts=prompts)
    for output in [
        jd.generate(KEY, model, prompts, max_new_tokens=2),
        jd.generate(KEY, model, [[1], [1]], max_new_tokens=2, processors=[guidance]),
        jd.speculative_generate(KEY, model, jd.PromptLookup(), prompts, max_new_tokens=2),
    ]:
        assert output.lengths.tolist() == [0, 2] and output.finish_reason[0] == INVALID
    beams = jd.beam_search(model, prompts, num_beams=1, max_new_tokens=2)
    assert beams.lengths.tolist() == [[0], [2]]


@pytest.fixture(params=[{}, {"num_beams": 2}, {"drafter": jd.PromptLookup()}], ids=str)
def full_slots(request):
    model, more = toys.trigram(toys.random_table(4)), {"drafter": request.param.get("drafter")}
    slots = jd.slots_init(
        model, num_slots=3, max_prompt_length=2, max_new_tokens=9, **request.param
    )
    for slot in range(3):
        slots, _ = jd.slots_admit(KEY, model, slots, slot, [slot], **more)
    return model, slots, more


def test_a_slot_that_does_not_exist_takes_and_gives_nothing(full_slots):
    model, slots, more = full_slots
    slots, held = jd.slots_release(slots, 1)
    assert held.lengths.min() == 1
    before = jax.device_get(jax.tree.leaves(slots))
    for slot in (3, -1, 2**31 - 1, 1):
        slots, output = jd.slots_release(slots, jnp.int32(slot))
        assert (output.tokens == -1).all() and not output.lengths.any()
        is_beams = isinstance(output, jd.Beams)
        assert (output.scores == -np.inf).all() if is_beams else output.finish_reason == INVALID
        if slot != 1:
            slots, info = jd.slots_admit(KEY, model, slots, jnp.int32(slot), [1], **more)
            assert (info.tokens == -1).all() and info.done
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(slots), before)


def test_a_slot_that_is_named_twice_on_the_device_steps_once(full_slots):
    model, slots, more = full_slots
    slots, info = jd.slots_step(model, slots, jnp.array([0, 0, 2]), **more)
    assert (info.tokens.reshape(3, -1)[:, 0] >= 0).tolist() == [True, False, True]
    assert jd.slots_release(slots, 0)[1].lengths.max() == 2


def test_a_tree_file_of_python_tuples_is_shown_the_right_form(tmp_path):
    (tmp_path / "tree").write_text("[(0,), (0, 0)]")
    with pytest.raises(ValueError, match=r"such as \[\[0\], \[0, 0\]\]"):
        jd.Tree.from_choices(tmp_path / "tree")
