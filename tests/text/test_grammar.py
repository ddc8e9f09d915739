import json
import re

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest
import tokenizers

import jaxdecode as jd
from jaxdecode.text import Grammar, GrammarMatcher
from tests import references, toys
from tests.references import text

KEY, NEW_TOKENS = jax.random.key(0), 48
SCHEMA = {
    "type": "object",
    "properties": {"é": {"type": "boolean"}, "n": {"type": "integer", "minimum": 1, "maximum": 50}},
    "required": ["é", "n"],
    "additionalProperties": False,
}
PATTERN, CHOICES = "(red|fox){1,3} [0-9]語", ["a.b", " red", "(x|y)\n", "🦊"]
GRAMMARS = [
    Grammar.from_json_schema(SCHEMA),
    Grammar.from_regex(PATTERN),
    Grammar.from_choices(CHOICES),
]
# llguidance takes this schema, and fails only once `age` has been written.
FAILS_MIDWAY = {
    "type": "object",
    "properties": {"age": {"const": 30}},
    "required": ["age"],
    "patternProperties": {"^age$": {"type": "integer"}},
    "additionalProperties": False,
}


def check(number, answer):
    if number == 0:
        jsonschema.validate(json.loads(answer), SCHEMA)
    else:
        assert re.fullmatch(PATTERN, answer) if number == 1 else answer in CHOICES


def noise_step(table, token, position, cache):
    return table[(token + position) % len(table)], cache


def noise_model(tokenizer, padding=70):
    """Random logits, which like the ids past the tokenizer's best."""
    table = np.random.default_rng(0).normal(size=(7, tokenizer.vocab_size + padding))
    table[:, tokenizer.vocab_size :] += 9
    return jd.from_step(noise_step, jnp.asarray(table, jnp.float32))


def sample(tokenizer, grammars, **options):
    matcher, model = GrammarMatcher(tokenizer, grammars, **options), noise_model(tokenizer)
    sizes = {"max_new_tokens": NEW_TOKENS, "eos": options.get("eos", tokenizer.eos)}
    prompts = [[5]] * len(grammars)
    state, info = jd.generate_init(KEY, model, prompts, **sizes, bitmask=matcher.bitmask())
    while not info.done.all():
        matcher.advance(info)
        state, info = jd.generate_step(model, state, bitmask=matcher.bitmask())
    texts = [tokenizer.decode(row, clean_up=False) for row in state.output.tokens]
    return texts, state.output, matcher


@pytest.mark.parametrize("name", ["llama2", pytest.param(references.SMOLLM, marks=pytest.mark.hub)])
def test_each_row_follows_its_own_grammar(load, name):
    texts, output, matcher = sample(load(name), GRAMMARS * 20)
    assert (output.finish_reason == jd.FinishReason.EOS.value).all() and not any(matcher.errors)
    for row, answer in enumerate(texts):
        check(row % 3, answer)
    assert len(set(texts[::3])) > 5


@pytest.mark.parametrize("choice", [*CHOICES, "", "\\d/"])
def test_a_choice_is_taken_to_the_letter(load, choice):
    assert set(sample(load("llama2"), [Grammar.from_choices([choice])] * 4)[0]) == {choice}


def test_beams_follow_their_grammars(load):
    tokenizer = load("llama2")
    model, matcher = noise_model(tokenizer), GrammarMatcher(tokenizer, GRAMMARS)
    options = {"num_beams": 3, "max_new_tokens": NEW_TOKENS, "bitmask": matcher.bitmask()}
    state, info = jd.beam_search_init(model, [[5]] * 3, jd.BeamParams(eos=2), **options)
    while not info.done.all():
        matcher.advance(info)
        state, info = jd.beam_search_step(model, state, bitmask=matcher.bitmask())
    for number, beams in enumerate(state.output.tokens):
        for tokens in beams:
            check(number, tokenizer.decode(tokens))


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"num_samples": 3}, {"num_samples": 3, "drafter": jd.PromptLookup()}],
    ids=["beams", "samples", "drafted samples"],
)
def test_a_stream_holds_a_prompts_beams_or_samples_to_its_grammar(load, options):
    tokenizer = load("llama2")
    model, matcher = noise_model(tokenizer), GrammarMatcher(tokenizer, GRAMMARS)
    infos = jd.stream(
        KEY, model, [[5]] * 3, max_new_tokens=NEW_TOKENS, eos=2, matcher=matcher, **options
    )
    for number, rows in enumerate(np.concatenate([info.tokens for info in infos], axis=2)):
        assert len({tuple(row[row >= 0]) for row in rows}) > 1
        for row in rows:
            check(number, tokenizer.decode(row[row >= 0], clean_up=False))


@pytest.mark.parametrize("loop", ["sampling", "samples", "beams", "chain", "tree"])
def test_slots_hold_each_request_to_its_grammar(load, loop):
    tokenizer, rng, options = load("llama2"), np.random.default_rng(0), {}
    model = noise_model(tokenizer)
    if loop == "chain":
        options = {"drafter": jd.ModelDrafter(noise_model(tokenizer, 0))}
    elif loop == "tree":
        model = jd.models.random_model(KEY, toys.TINY_LLAMA | {"vocab_size": tokenizer.vocab_size})
        heads = toys.random_heads(32, tokenizer.vocab_size)
        options = {"drafter": jd.MedusaDrafter(heads, jd.Tree.from_choices([[0], [1], [0, 0]]))}
    sizes = {"num_slots": 2, "max_prompt_length": 1, "max_new_tokens": NEW_TOKENS, "eos": 2}
    sizes |= {"beams": {"num_beams": 2}, "samples": {"num_samples": 2}}.get(loop, {})
    slots = jd.slots_init(model, **sizes, **options)
    matcher, waiting, running = GrammarMatcher(tokenizer, [None] * 2), [0, 1, 2, 1, 0], {}
    while waiting or running:
        for slot in sorted({0, 1} - running.keys())[: len(waiting)]:
            running[slot] = waiting.pop()
            matcher.reset(slot, GRAMMARS[running[slot]])
            mask = matcher.bitmask(rows=slot)
            slots, info = jd.slots_admit(KEY, model, slots, slot, [5], bitmask=mask, **options)
            matcher.advance(info, rows=slot)
        order = rng.permutation(2)[: rng.integers(1, 3)].tolist()
        proposal = jd.slots_propose(slots, order, **options) if options else None
        mask = matcher.bitmask(proposal, rows=order)
        slots, info = jd.slots_step(model, slots, order, proposal=proposal, bitmask=mask, **options)
        matcher.advance(info, rows=order)
        for slot in np.flatnonzero(slots.finished).tolist():
            slots, output = jd.slots_release(slots, slot)
            check(running.pop(slot), tokenizer.decode(np.atleast_2d(output.tokens)[-1]))


def test_a_grammar_that_fails_spoils_only_its_row_and_says_why(load):
    many = {"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(2500)}}
    grammars = [*map(Grammar.from_json_schema, [many, *[FAILS_MIDWAY] * 8]), GRAMMARS[0], None]
    texts, output, matcher = sample(load("llama2"), grammars)
    assert "max is 2000" in matcher.errors[0] and matcher.errors[-2:] == [None, None]
    failed = output.finish_reason == jd.FinishReason.INVALID.value
    assert failed.tolist() == list(map(bool, matcher.errors)) and failed[1:9].any()
    assert {texts[row] for row in range(9) if not failed[row]} <= {'{"age": 30}'}
    check(0, texts[-2])


@pytest.mark.parametrize(
    ("schema", "answer"),
    [
        ({"const": "</s>"}, '"</s>"'),
        ({"name": "x", "strict": True, "schema": {"enum": ["a"]}}, '"a"'),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 1}}}, "1"),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 3}, str(2**53 + 2)),
        ({"const": {"schema": 2**53}}, f'{{"schema": {2**53}}}'),
    ],
)
def test_schemas_with_one_answer(load, schema, answer):
    texts, output, _ = sample(load("llama2"), [Grammar.from_json_schema(schema)] * 4)
    assert set(texts) == {answer} and (output.finish_reason == jd.FinishReason.EOS.value).all()


def test_the_schema_true_allows_any_json_value(load):
    tokenizer, anything = load("llama2"), [Grammar.from_json_schema(True)]
    for value, fits in [("null", True), ('{"a": [1.5]}', True), ('"x"', True), ("fox", False)]:
        matcher = GrammarMatcher(tokenizer, anything)
        tokens = [*tokenizer.encode(value, special=False), 2]
        matcher.advance(jd.GenerateInfo(np.array([tokens]), None, None))
        assert (matcher.errors == [None]) == fits


def test_an_eos_with_text_of_its_own_never_ends_an_answer_early(load):
    tokenizer = load("llama2")
    [dot] = tokenizer._spell(".")
    texts, *_ = sample(tokenizer, [Grammar.from_regex(r"a\.b")] * 8, eos=dot)
    assert set(texts) == {"a.b."}


def test_a_file_saved_by_the_installed_tokenizers_library(tmp_path):
    path = str(text.write_llama2(tmp_path) / "tokenizer.json")
    tokenizers.Tokenizer.from_file(path).save(path)
    for number, answer in enumerate(sample(jd.models.load_tokenizer(tmp_path), GRAMMARS)[0]):
        check(number, answer)


@pytest.mark.hub
def test_t5_follows_what_it_can_spell_and_says_when_it_cannot(load):
    schema = {"type": "array", "items": {"enum": ["a .", True]}, "minItems": 2, "maxItems": 2}
    grammars = [Grammar.from_json_schema(schema)] * 6 + [GRAMMARS[0]]
    texts, output, matcher = sample(load(references.T5), grammars)
    for answer in texts[:-1]:
        jsonschema.validate(json.loads(answer), schema)
    assert output.finish_reason[-1] == jd.FinishReason.INVALID.value
    assert "no token of this vocabulary" in matcher.errors[-1]


def test_a_mask_that_is_set_past_the_tokenizer_draws_no_padding(load):
    """XGrammar's is, and so the docs pass `vocab_size=tokenizer.vocab_size` with it."""
    tokenizer, ones = load("llama2"), np.full(14, -1, np.int32)
    given = KEY, noise_model(tokenizer), [[5]] * 50
    for vocab_size in (None, tokenizer.vocab_size):
        _, info = jd.generate_init(*given, max_new_tokens=1, bitmask=ones, vocab_size=vocab_size)
        assert (info.tokens.max() < tokenizer.vocab_size) == (vocab_size is not None)


def test_what_cannot_be_enforced_is_named(load):
    tokenizer = load("llama2")
    for call, message in [
        (lambda: Grammar.from_json_schema({"const": 2**53 + 1}), "9007199254740993"),
        (lambda: Grammar.from_json_schema({"enum": [{"id": [-(2**60)]}]}), str(2**60)),
        (lambda: Grammar.from_json_schema(False), "no value fits"),
        (lambda: Grammar.from_json_schema("{}"), "json.loads"),
        (lambda: Grammar.from_regex("(a"), "pattern cannot be enforced"),
        (lambda: Grammar.from_choices("ab"), "list of one or more"),
        (lambda: GrammarMatcher(tokenizer, GRAMMARS[0]), "must be a list"),
        (lambda: GrammarMatcher(tokenizer, [SCHEMA]), "must be a jd.text.Grammar"),
        (lambda: GrammarMatcher(tokenizer, GRAMMARS, eos=[]), "needs EOS"),
        (lambda: GrammarMatcher(tokenizer, GRAMMARS).reset(3, None), "from 0 to 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
