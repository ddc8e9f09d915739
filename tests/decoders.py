"""Decoders as a user would write them, and a check of every loop against their plain passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxdecode as jd
from tests import oracle as sampling
from tests import toys
from tests.beam import oracle

VOCAB, WIDTH, HEADS, GROUPS, LAYERS, LONGEST = 11, 16, 4, 2, 3, 48
KEY, GREEDY = jax.random.key(0), jd.SamplingParams(temperature=0)
PROMPTS = [[3, 9, 4, 3, 9], [5]]


def weights(seed=0):
    rng, size = np.random.default_rng(seed), WIDTH // HEADS

    def normal(*shape, scale):
        return jnp.asarray(rng.normal(0, scale, shape), jnp.float32)

    layers = {
        "qkv": normal(LAYERS, WIDTH, HEADS + 2 * GROUPS, size, scale=0.5),
        "out": normal(LAYERS, HEADS, size, WIDTH, scale=0.3),
        "window": jnp.array([LONGEST, 3, LONGEST]),
    }
    tables = {"tokens": normal(VOCAB, WIDTH, scale=1), "places": normal(LONGEST, WIDTH, scale=1)}
    return tables | {"layers": layers, "head": normal(WIDTH, VOCAB, scale=0.3)}


def layer(x, w, attention):
    heads = jnp.einsum("bni,ihd->bnhd", jnp.tanh(x), w["qkv"])
    query, key, value = jnp.split(heads, [HEADS, HEADS + GROUPS], axis=2)
    seen = attention(query, key, value, window=w["window"], softcap=3.0)
    return x + jnp.einsum("bnhd,hdo->bno", seen, w["out"])


def unrolled(w, tokens, positions, attention):
    x = w["tokens"][tokens] + w["places"][positions]
    for i in range(LAYERS):
        x = layer(x, {name: leaf[i] for name, leaf in w["layers"].items()}, attention)
    return x


def scanned(w, tokens, positions, attention):
    x = w["tokens"][tokens] + w["places"][positions]
    step = jax.checkpoint(lambda x, each: (layer(x, each, attention), x.sum()))
    return jax.lax.scan(step, x, w["layers"])[0]


def head(w, hidden):
    return hidden @ w["head"]


def plain_attention(query, key, value, window, softcap):
    key, value = (jnp.repeat(part, query.shape[2] // part.shape[2], 2) for part in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[3] ** 0.5
    back = np.subtract.outer(*[np.arange(query.shape[1], dtype=np.int32)] * 2)[None, None]
    scores = jnp.where(
        (back >= 0) & (back < window), softcap * jnp.tanh(scores / softcap), -jnp.inf
    )
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)


def full_pass(w, apply=unrolled):
    """`(tokens, positions, ...) -> logits`, with no cache and nothing of jaxdecode's."""
    return lambda tokens, where, *more: head(w, apply(w, tokens, where, plain_attention, *more))


def next_logits(full_pass, *inputs):
    """The logits after a sequence, from rerunning the model on all of it."""
    run = jax.jit(full_pass)

    def after(sequence):
        padded = np.array([[*sequence, *[0] * (LONGEST - len(sequence))]], np.int32)
        logits = run(padded, np.arange(LONGEST)[None], *inputs)
        return np.asarray(logits, np.float64)[0, len(sequence) - 1]

    return after


def greedy(after, prompt, count):
    sequence = list(prompt)
    for _ in range(count):
        sequence.append(int(after(sequence).argmax()))
    return sequence[len(prompt) :]


def assert_top_3_sequences(tokens, after, prompt, temperature):
    """Sampled rows fit the enumerated chances under a top-k of 3, and not those at a bias."""
    rows = list(map(tuple, tokens.tolist()))

    def p_value(last_temperature):
        chances = {(): 1.0}
        for each in [temperature] * (len(rows[0]) - 1) + [last_temperature]:
            chances = {
                (*start, token): chance * more
                for start, chance in chances.items()
                for token, more in enumerate(
                    sampling.probabilities(after([*prompt, *start]), each, top_k=3)
                )
                if more
            }
        numbers = {text: number for number, text in enumerate(chances)}
        return sampling.fit([numbers[row] for row in rows], np.array([*chances.values()]))

    assert p_value(temperature) > 1e-3
    assert p_value(2 * temperature) < 1e-5


def assert_every_loop(model, full_pass, inputs=None, *, trees=True):
    """Sampling, beams, a draft model, prompt lookup, Medusa and slots."""
    rows = [jax.tree.map(lambda leaf, i=i: leaf[i : i + 1], inputs) for i in range(len(PROMPTS))]
    afters = [next_logits(full_pass, *([] if row is None else [row])) for row in rows]
    expected = [greedy(after, prompt, 10) for after, prompt in zip(afters, PROMPTS, strict=True)]
    options = {"max_new_tokens": 10, "inputs": inputs}
    assert jd.generate(KEY, model, PROMPTS, GREEDY, **options).tokens.tolist() == expected

    beams = jd.beam_search(model, PROMPTS, num_beams=3, **options)
    for i, (after, prompt) in enumerate(zip(afters, PROMPTS, strict=True)):
        found = oracle.search(lambda s, after=after, p=prompt: after([*p, *s]), 3, 10)
        oracle.assert_beams(beams, i, found)

    drafters = [jd.ModelDrafter(model), jd.PromptLookup()]
    if trees:
        tree = jd.Tree.from_choices([[rank] for rank in range(VOCAB)] + [[0, 0], [1, 0], [1, 1]])
        drafters.append(jd.MedusaDrafter(toys.random_heads(WIDTH, VOCAB), tree))
    for drafter in drafters:
        output = jd.speculative_generate(KEY, model, drafter, PROMPTS, GREEDY, **options)
        assert output.tokens.tolist() == expected and output.drafted.any()
        assert output.accepted.any() or isinstance(drafter, jd.PromptLookup)

    sizes = {"num_slots": 2, "max_prompt_length": 6, "max_new_tokens": 10}
    slots = jd.slots_init(model, GREEDY, inputs=rows[0], **sizes)
    step = functools.partial(jd.slots_step, model, steps=3)
    for slot, prompt in enumerate(PROMPTS):
        slots, _ = jd.slots_admit(KEY, model, slots, slot, prompt, inputs=rows[slot])
        slots, _ = step(slots)
    while not slots.finished.all():
        slots, _ = step(slots)
    for slot, tokens in enumerate(expected):
        slots, output = jd.slots_release(slots, slot)
        assert output.tokens.tolist() == tokens
