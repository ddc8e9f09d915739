"""Every option, through every driver and method, against the whole loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.loops.output import PADDING
from tests import decoders, toys
from tests.decoders import KEY, VOCAB, WIDTH
from tests.marks import slow

PROMPTS, NEW, RNG = [[3, 9, 4, 3, 9], [5]], 12, np.random.default_rng(0)
KEYS, PARAMS = (
    jax.random.key_data(jax.random.split(jax.random.key(0))),
    jd.SamplingParams(temperature=2.0, top_k=4),
)


def with_inputs(w, tokens, positions, attention, shift):
    return decoders.scanned(w, tokens, positions, attention) + shift[:, None]


MODEL = jd.from_decoder(with_inputs, decoders.weights(), head=decoders.head)
FOR_ALL = {
    "eos": [[7], [-1]],
    "budget": [NEW, 9],
    "processors": [jd.Penalties(repetition=1.5)],
    "inputs": jnp.asarray(RNG.normal(size=(2, WIDTH)), jnp.float32),
    "vocab_size": VOCAB - 1,
    "implementation": "xla",
    "top_n": 2,
}
FOR_DRAWS = {"num_samples": 3, "filtered_logprobs": True, "max_kept": 3, "kept_bitmask": True}
FOR_DRAFTS = {"drafts": 2, "method": "lossy_typical", "threshold": (0.05, 0.2)}
FOR_BEAMS = {"pool": False, "bias": jnp.asarray(RNG.normal(size=VOCAB), jnp.float32)}
FOR_BEAMS["num_groups"] = 2
MEDUSA = jd.MedusaDrafter(toys.random_heads(WIDTH, VOCAB), jd.DynamicTree(6, depth=3))
# What chooses each method, and all the options that mean something to it.
METHODS = {
    "sampling": ({}, FOR_ALL | FOR_DRAWS),
    "beams": ({"num_beams": 4}, FOR_ALL | FOR_BEAMS),
    "chains": ({"drafter": jd.ModelDrafter(MODEL)}, FOR_ALL | FOR_DRAWS | FOR_DRAFTS),
    "trees": ({"drafter": MEDUSA}, FOR_ALL | FOR_DRAWS | FOR_DRAFTS | {"num_samples": None}),
}


def arguments(choice):
    """The prefix of the method's calls, and their first arguments."""
    if "num_beams" in choice:
        return "beam_search", {"model": MODEL, "prompts": PROMPTS, **choice}
    given = {"key": KEYS, "model": MODEL, "prompts": PROMPTS, "params": PARAMS, **choice}
    return "speculative" if choice else "generate", given


def whole(choice, options):
    name, given = arguments(choice)
    loop = jd.speculative_generate if name == "speculative" else getattr(jd, name)
    return vars(loop(max_new_tokens=NEW, **given, **options))


def stepwise(choice, options):
    name, given = arguments(choice)
    state, info = getattr(jd, f"{name}_init")(max_new_tokens=NEW, **given, **options)
    models = [given[each] for each in ("model", "drafter") if each in given]
    while not info.done.all():
        state, info = getattr(jd, f"{name}_step")(*models, state)
    assert info.done.shape == state.done.shape == info.tokens.shape[: info.done.ndim]
    return vars(state.output)


def streamed(choice, options):
    given = {"key": None} | arguments(choice)[1]
    infos = list(jd.stream(max_new_tokens=NEW, steps=2, **given, **options))
    fields = {name: value for name, value in vars(infos[-1]).items() if value is not None}
    axis = infos[-1].done.ndim
    is_token = np.concatenate([info.tokens for info in infos], axis) >= 0
    for name in fields.keys() & PADDING.keys():
        joined = np.concatenate([getattr(info, name) for info in infos], axis)
        fields[name] = np.full(
            (*is_token.shape[:-1], NEW, *joined.shape[axis + 1 :]), PADDING[name]
        )
        for row in np.ndindex(is_token.shape[:-1]):
            fields[name][row][: is_token[row].sum()] = joined[row][is_token[row]]
    if "num_beams" in choice:
        fields["steps"] = fields.pop("target_calls")[:, 0] + 1
    return fields


def in_slots(choice, options):
    """The second request starts later than the first, and slots are stepped out of order."""
    own = {name: options[name] for name in ("eos", "budget", "inputs") if name in options}
    rows = [{name: np.asarray(each)[i : i + 1] for name, each in own.items()} for i in range(2)]
    params, more = arguments(choice)[1].get("params"), {"drafter": choice.get("drafter")}
    sizes = {"num_slots": 3, "max_prompt_length": 5, "max_new_tokens": NEW}
    slots = jd.slots_init(MODEL, params, **sizes, **choice, **options | rows[0])
    step = functools.partial(jd.slots_step, MODEL, order=[0, 2], steps=2, **more)
    for i, slot in enumerate([2, 0]):
        slots, _ = jd.slots_admit(KEYS[i], MODEL, slots, slot, PROMPTS[i], **rows[i], **more)
        slots, _ = step(slots)
    while slots.finished.sum() < 2:
        slots, _ = step(slots)
    slots, first = jd.slots_release(slots, 2)
    return vars(jax.tree.map(lambda *parts: np.stack(parts), first, jd.slots_release(slots, 0)[1]))


def scheduled(choice, options):
    given = {"key": None, "drafter": None} | arguments(choice)[1]
    llm = jd.LLM(given.pop("model"), drafter=given.pop("drafter"))
    answers, fields = np.array(llm.generate(max_new_tokens=NEW, **given, **options)), {}
    for name, value in vars(answers.flat[0]).items():
        each = [getattr(answer, name) for answer in answers.flat]
        if name in PADDING and value is not None:
            fields[name] = np.full((len(each), NEW, *np.shape(value)[1:]), PADDING[name])
            for row, values in zip(fields[name], each, strict=True):
                row[: len(values)] = values
        elif name in ("finish_reason", "target_calls", "score"):
            fields["scores" if name == "score" else name] = np.array(each)
    fields = {name: x.reshape(*answers.shape, *x.shape[1:]) for name, x in fields.items()}
    return fields | {"steps": fields["target_calls"].reshape(2, -1)[:, 0] + 1}


@functools.cache
def expected(method):
    return {name: each for name, each in whole(*METHODS[method]).items() if each is not None}


def test_no_option_is_left_out_here():
    assert (
        FOR_ALL | FOR_DRAWS | FOR_DRAFTS | FOR_BEAMS
    ).keys() == jd.Options.__annotations__.keys()


# By default each method runs in two drivers or more, and each driver runs two methods or more.
_REPEATS = {"chains": (stepwise, scheduled), "trees": (streamed, in_slots)}
_REPEATS |= {"sampling": (stepwise, in_slots), "beams": (streamed,)}


@pytest.mark.parametrize(
    ("method", "driver"),
    [
        slow(method, driver) if driver in _REPEATS.get(method, ()) else (method, driver)
        for method in METHODS
        for driver in (stepwise, streamed, in_slots, scheduled)
    ],
)
def test_every_driver_gives_what_the_whole_loop_gives(method, driver):
    found, wanted = driver(*METHODS[method]), expected(method)
    not_streamed = {"lengths", "drafted", "accepted"} if driver in (streamed, scheduled) else set()
    for name in wanted.keys() - not_streamed:
        assert found[name].shape == wanted[name].shape, name
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("method", METHODS)
def test_the_options_take_effect_in_the_whole_loop(method):
    output, (choice, options) = expected(method), METHODS[method]
    tokens = np.asarray(output["tokens"])
    assert 7 in tokens[0] and (tokens[1] >= 0).sum(-1).max() == 9 and VOCAB - 1 not in tokens
    changes = {"inputs": -options["inputs"], "processors": [jd.Penalties(repetition=0.5)]}
    changes |= {"bias": -FOR_BEAMS["bias"]} if method == "beams" else {}
    changes |= {"threshold": (0.9, 0.9)} if "drafter" in choice else {}
    for name, value in changes.items():
        assert (whole(choice, options | {name: value})["tokens"] != tokens).any(), name
    if method == "beams":
        assert tokens.shape == (2, 2, NEW)
        return
    assert tokens.shape == ((2, NEW) if method == "trees" else (2, 3, NEW))
    assert output["top_tokens"].shape[-1] == 2 and output["overflow"].any()
    assert (np.bitwise_count(output["kept_bitmask"][..., 0])[tokens >= 0] == 4).all()
    if "drafter" in choice:
        assert output["accepted"].shape[-1] == 2 and output["accepted"].any()


@pytest.mark.parametrize("driver", [whole, stepwise, streamed, in_slots])
@pytest.mark.parametrize("method", ["sampling", "beams", "chains"])
def test_an_option_with_no_meaning_is_refused_with_the_reason(method, driver):
    choice, options = METHODS[method]
    others = (FOR_DRAWS | FOR_DRAFTS | FOR_BEAMS).items()
    for name, value in (each for each in others if each[0] not in options):
        with pytest.raises(ValueError, match=f"^{name} (is for|means nothing to) "):
            driver(choice, {name: value})
    with pytest.raises(TypeError, match=r"top_k is not an option of this call\. There are: eos"):
        driver(choice, {"top_k": 3})


def test_other_combinations_with_no_meaning():
    sizes, model = (
        {"num_slots": 2, "max_prompt_length": 5, "max_new_tokens": 2},
        toys.trigram(toys.random_table(3)),
    )
    with pytest.raises(ValueError, match="Pass drafter or num_beams"):
        jd.slots_init(model, drafter=jd.PromptLookup(), num_beams=2, **sizes)
    with pytest.raises(TypeError, match=r"Call jd\.beam_search"):
        jd.generate(KEY, model, [[1]], max_new_tokens=2, num_beams=2)
    with pytest.raises(ValueError, match=r"In slots, bias must be \[vocab\]"):
        jd.slots_init(model, num_beams=2, bias=jnp.zeros((2, 3)), **sizes)
    slots = jd.slots_init(model, num_samples=2, **sizes)
    with pytest.raises(ValueError, match="which of a slot's samples"):
        jd.slots_admit(KEY, model, slots, 0, [1], resume=True)
    with pytest.raises(TypeError, match="state must be a BeamSearchState"):
        jd.beam_search_step(model, slots)
