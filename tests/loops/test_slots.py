from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import toys

KEY, SLOTS, VOCAB = jax.random.key(0), 6, 5
TABLE = jnp.asarray(toys.random_table(VOCAB, spread=1.0))
TREES = [jd.Tree.from_choices(c) for c in ([[0], [1], [2], [0, 0], [1, 1]], [[1], [1, 0]], [])]


class SharedIndex(NamedTuple):
    """Its cache has stacked layers, and one index for the whole batch."""

    table: jax.Array

    def prefill(self, prompts, max_new_tokens):
        layers = jnp.stack([prompts.max(1), prompts[:, 0]])
        return self.decode(prompts[:, 0], (jnp.int32(0), layers))

    def decode(self, tokens, cache):
        index, layers = cache
        return self.table[(layers[0] + index) % VOCAB, tokens], (index + 1, layers)


def setup(loop):
    model, options = toys.TreeTrigram(TABLE), {}
    if loop == "beams":
        model = jd.models.random_model(KEY, toys.TINY_LLAMA | {"vocab_size": VOCAB})
        options = {"num_beams": 3}
    elif loop == "medusa":
        options = {"drafter": jd.MedusaDrafter(toys.random_heads(VOCAB**2, VOCAB), TREES[0])}
    elif loop == "chain":
        model, options = toys.trigram(TABLE), {"drafter": jd.ModelDrafter(toys.trigram(TABLE / 2))}
    elif loop == "shared index":
        model = SharedIndex(TABLE)
    processors = [jd.Penalties(), jd.BannedWords([[-1] * 2]), jd.StopSequences([[-1] * 2] * 2)]
    sizes = {"num_slots": SLOTS, "max_prompt_length": 5, "max_new_tokens": 8, "eos": [0, -1]}
    slots = jd.slots_init(model, processors=processors, **sizes, **options)
    return model, {"drafter": options.get("drafter")}, slots


def random_request(loop, number):
    rng = np.random.default_rng(number)
    params = jd.BeamParams(length_penalty=rng.normal(), early_stopping=rng.integers(3))
    if loop != "beams":
        choices = {"temperature": [0, 0.7, 2], "top_k": [0, 2, None], "top_p": [0.6, None]}
        params = jd.SamplingParams(**{name: rng.choice(each) for name, each in choices.items()})
    processors = [
        jd.Penalties(repetition=rng.uniform(1, 2), frequency=rng.random()),
        jd.BannedWords([rng.integers(VOCAB, size=rng.integers(1, 3)).tolist()]),
        jd.StopSequences([rng.integers(VOCAB, size=2).tolist()]),
    ]
    return {
        "key": jax.random.key(number),
        "prompt": rng.integers(VOCAB, size=rng.integers(1, 6)).tolist(),
        "params": params,
        "budget": rng.integers(1, 9),
        "eos": [None, 1, [2, 3], [-1]][rng.integers(4)],
        "processors": [each for each in processors if rng.random() < 0.6],
        "tree": TREES[rng.integers(3)] if loop == "medusa" else None,
    }


@pytest.mark.parametrize(
    ("loop", "count"),
    [
        *((loop, 30) for loop in ("sampling", "beams", "chain", "medusa", "shared index")),
        pytest.param("sampling", 1000, marks=pytest.mark.slow),
    ],
)
def test_requests_that_come_and_go_get_the_tokens_that_they_get_alone(loop, count, compilations):
    jax.clear_caches()
    (model, more, slots), rng = setup(loop), np.random.default_rng(0)
    requests = [random_request(loop, number) for number in range(count)]
    waiting, running, outputs = list(range(count)), {}, {}
    while waiting or running:
        for slot in rng.permutation(SLOTS).tolist():
            if slot not in running and waiting and rng.random() < 0.7:
                running[slot] = waiting.pop()
                slots, _ = jd.slots_admit(
                    model=model, slots=slots, slot=slot, **requests[running[slot]], **more
                )
        order = rng.permutation(SLOTS)[: rng.integers(SLOTS + 1)].tolist()
        old, (slots, _) = slots, jd.slots_step(model, slots, order, **more)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old._state) if leaf.size > 50)
        finished = np.asarray(slots.finished)
        for slot in list(running):
            if finished[slot] or rng.random() < 0.02:  # Some are abandoned, and tried again.
                slots, output = jd.slots_release(slots, slot)
                number = running.pop(slot)
                outputs.update({number: output}) if finished[slot] else waiting.append(number)
    assert [compilations.count(f"jit({name})") for name in ("admit", "step", "release")] == [1] * 3
    assert not slots.occupied.any()

    for number, request in enumerate(requests):
        slots, _ = jd.slots_admit(model=model, slots=slots, slot=0, **request, **more)
        while not slots.finished.any():
            slots, _ = jd.slots_step(model, slots, [0], **more)
        slots, alone = jd.slots_release(slots, 0)
        np.testing.assert_array_equal(outputs[number].tokens, alone.tokens)


@pytest.mark.parametrize("loop", ["sampling", "beams", "shared index"])
def test_a_reused_slot_keeps_nothing_and_gives_what_the_loop_gives(loop):
    (model, more, fresh), (_, _, used) = setup(loop), setup(loop)
    request = random_request(loop, 5) | {"budget": 8, "eos": [-1]}
    used, _ = jd.slots_admit(model=model, slots=used, slot=2, **random_request(loop, 1), **more)
    used, _ = jd.slots_step(model, used, [2], **more)
    used, fresh = (
        jd.slots_admit(model=model, slots=s, slot=2, **request, **more)[0] for s in (used, fresh)
    )
    rows = (jax.tree.leaves(s._take(jnp.array([2]))) for s in (used, fresh))
    assert all((a == b).all() for a, b in zip(*rows, strict=True))
    while not used.finished.any():
        used, _ = jd.slots_step(model, used, **more)
    given = model, [request["prompt"]], request["params"]
    options = {"max_new_tokens": 8, "processors": request["processors"]}
    if loop == "beams":
        expected = jd.beam_search(*given, num_beams=3, **options)
    else:
        expected = jd.generate(request["key"][None], *given, **options)
    np.testing.assert_array_equal(jd.slots_release(used, 2)[1].tokens, expected.tokens[0])


def test_bad_arguments_are_named():
    model, _, slots = setup("sampling")
    for changes, message in [
        ({"prompt": [1] * 6}, "max_prompt_length is 5"),
        ({"prompt": []}, "at least one"),
        ({"slot": SLOTS}, "slot must be between"),
        ({"params": jd.SamplingParams(eta=0.1)}, "compiled without eta"),
        ({"params": jd.SamplingParams(top_k=[1, 2])}, "for one request"),
        ({"processors": [jd.DRY(1.0)]}, "compiled without this DRY"),
        ({"processors": [jd.BannedWords([[1, 2, 3]])]}, r"room for \(1, 2\)"),
        ({"drafter": jd.PromptLookup()}, "drafter="),
    ]:
        with pytest.raises(ValueError, match=message):
            jd.slots_admit(KEY, model, slots, **{"slot": 0, "prompt": [1]} | changes)
    with pytest.raises(ValueError, match="twice"):
        jd.slots_step(model, slots, [1, 1])
    jd.slots_release(slots, 0)
    with pytest.raises(ValueError, match="consumed"):
        jd.slots_step(model, slots)


def finish(model, slots, slot, **more):
    while not slots.finished[slot]:
        slots, _ = jd.slots_step(model, slots, **more)
    return jd.slots_release(slots, slot)


@pytest.mark.parametrize("loop", ["sampling", "guided", "draft model", "own cache", "beams"])
def test_a_resumed_slot_gives_what_the_whole_conversation_gives_afresh(loop):
    model = jd.models.random_model(KEY, toys.TINY_LLAMA | {"max_position_embeddings": 128})
    options = {"processors": [jd.Penalties(repetition=1.5)], "max_new_tokens": 6}
    if loop == "guided":
        options["processors"].append(jd.Guidance(2.0))
    elif loop == "draft model":
        options["drafter"] = jd.ModelDrafter(model)
    elif loop == "own cache":
        model = toys.trigram(TABLE)
    elif loop == "beams":
        options["num_beams"] = 2
    slots, more = (
        jd.slots_init(model, num_slots=3, max_prompt_length=70, **options),
        {"drafter": options.get("drafter")},
    )
    conversation, rng = [], np.random.default_rng(0)
    for turn, (length, budget) in enumerate([(20, 6), (3, 1), (30, 4)]):
        key, prompt = jax.random.key(turn), rng.integers(VOCAB, size=length).tolist()
        conversation += prompt
        slots, _ = jd.slots_admit(
            key, model, slots, 1, prompt, budget=budget, resume=turn > 0, **more
        )
        slots, _ = jd.slots_admit(key, model, slots, 2, conversation, budget=budget, **more)
        slots, resumed = finish(model, slots, 1, **more)
        slots, afresh = finish(model, slots, 2, **more)
        np.testing.assert_array_equal(resumed.tokens, afresh.tokens)
        np.testing.assert_allclose(resumed.logprobs, afresh.logprobs, atol=1e-4)
        conversation += resumed.tokens.ravel()[:budget].tolist()
    with pytest.raises(ValueError, match="conversation has 71 tokens"):
        jd.slots_admit(KEY, model, slots, 1, [1] * 7, resume=True, **more)
    assert not slots.occupied.any()  # They were not consumed.


def test_a_resumed_slot_never_reads_what_other_weights_cached():
    old, new = (jd.models.random_model(jax.random.key(n), toys.TINY_LLAMA) for n in range(2))

    def second_turn(admitting, stepping, resuming):
        slots = jd.slots_init(old, num_slots=1, max_prompt_length=8, max_new_tokens=3)
        slots, _ = jd.slots_admit(KEY, admitting, slots, 0, [1, 2, 3])
        slots, first = finish(stepping, slots, 0)
        slots, resumed = jd.slots_admit(KEY, resuming, slots, 0, [4], resume=True)
        _, afresh = jd.slots_admit(KEY, resuming, slots, 0, [1, 2, 3, *first.tokens.tolist(), 4])
        np.testing.assert_allclose(resumed.logprobs, afresh.logprobs, atol=1e-5)

    for models in [(old, old, new), (old, new, new), (old, new, old)]:
        second_turn(*models)


def test_a_conversation_that_has_lost_its_slot_cannot_resume():
    model = toys.trigram(TABLE)
    slots = jd.slots_init(model, num_slots=2, max_prompt_length=8, max_new_tokens=1)
    numbers = []
    for slot in (0, 0, 1):
        slots, _ = jd.slots_admit(KEY, model, slots, slot, [1, 2])
        numbers.append(slots.conversations[slot])
        slots, _ = jd.slots_release(slots, slot)
    lost, present, elsewhere = numbers

    def resume(slots, number):
        return jd.slots_admit(KEY, model, slots, 0, [3], resume=number)

    for stale in (True, lost, elsewhere):
        with pytest.raises(ValueError, match="Slot 0 has been used by another"):
            resume(slots, stale)
    slots, info = jax.jit(resume)(slots, lost)  # On the device it is invalid, and changes nothing.
    assert info.tokens == -1 and not slots.occupied.any()
    slots, info = resume(slots, present)
    assert info.tokens >= 0 and slots.conversations[0] == present


def test_a_prompt_is_read_at_its_own_width_and_a_resumed_one_without_its_past():
    widths = []

    def apply(table, tokens, positions, attention):
        jax.debug.callback(lambda tokens: widths.append(tokens.shape[1]), tokens)
        x = table[tokens][:, :, None]
        return attention(x, x, x)[:, :, 0]

    model = jd.from_decoder(apply, jnp.eye(VOCAB))
    slots = jd.slots_init(model, num_slots=2, max_prompt_length=1024, max_new_tokens=4)
    for length, resume in [(5, False), (100, False), (5, True)]:
        slots, _ = jax.block_until_ready(
            jd.slots_admit(KEY, model, slots, 0, [1] * length, resume=resume)
        )
    jax.effects_barrier()
    assert widths[-3:] == [32, 128, 33]


@pytest.mark.parametrize("loop", ["sampling", "beams", "chain"])
def test_several_requests_and_steps_in_one_call_equal_one_at_a_time(loop):
    (model, more, single), (_, _, several) = setup(loop), setup(loop)
    keys, prompts, budget = jax.random.split(jax.random.key(0), 2), [[1, 2, 3], [4]], [8, 3]
    several, first = jd.slots_admit(
        keys, model, several, [4, 1], prompts, budget=budget, eos=[-1], **more
    )
    for i, slot in enumerate([4, 1]):
        single, info = jd.slots_admit(
            keys[i], model, single, slot, prompts[i], budget=budget[i], eos=[-1], **more
        )
        np.testing.assert_array_equal(first.tokens[i], info.tokens)
    several, together = jd.slots_step(model, several, steps=3, **more)
    infos = []
    for _ in range(3):
        single, info = jd.slots_step(model, single, **more)
        infos.append(np.asarray(info.tokens))
    apart = np.stack(infos, -1 if loop == "beams" else 1).reshape(SLOTS, -1)
    for found, expected in zip(np.reshape(together.tokens, (SLOTS, -1)), apart, strict=True):
        assert found[found >= 0].tolist() == expected[expected >= 0].tolist()
    assert together.done.tolist() == info.done.tolist() and (apart >= 0).sum() >= 5
