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
TRACES = []


class Counted(toys.TreeTrigram):
    def decode(self, tokens, cache):
        TRACES.append("decode")
        return super().decode(tokens, cache)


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
    model, options = Counted(TABLE), {}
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
    [("sampling", 1000), ("beams", 80), ("chain", 80), ("medusa", 80), ("shared index", 40)],
)
def test_requests_that_come_and_go_get_the_tokens_that_they_get_alone(loop, count):
    (model, more, slots), rng = setup(loop), np.random.default_rng(0)
    requests = [random_request(loop, number) for number in range(count)]
    waiting, running, outputs, traced = list(range(count)), {}, {}, None
    while waiting or running:
        for slot in rng.permutation(SLOTS).tolist():
            if slot not in running and waiting and rng.random() < 0.7:
                running[slot] = waiting.pop()
                slots, _ = jd.slots_admit(
                    model=model, slots=slots, slot=slot, **requests[running[slot]], **more
                )
        order = rng.permutation(SLOTS)[: rng.integers(SLOTS + 1)].tolist()
        old, (slots, _) = slots, jd.slots_step(model, slots, order, **more)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old._table) if leaf.size > 50)
        traced, finished = traced or len(TRACES), np.asarray(slots.finished)
        for slot in list(running):
            if finished[slot] or rng.random() < 0.02:  # Some are abandoned, and tried again.
                slots, output = jd.slots_release(slots, slot)
                number = running.pop(slot)
                outputs.update({number: output}) if finished[slot] else waiting.append(number)
    assert len(TRACES) == traced and not slots.occupied.any()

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
    rows = (jax.tree.leaves(s._table.take(jnp.array([2]))) for s in (used, fresh))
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
