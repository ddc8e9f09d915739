import hypothesis
import hypothesis.strategies as st
import jax
import pytest

import jaxdecode as jd
from tests import references
from tests.references import text

HUB = [references.GPT2, references.SMOLLM, references.T5, references.FLAN]
NAMES = ["llama2", *(pytest.param(name, marks=pytest.mark.hub) for name in HUB)]


def draw_tokens(data, tokenizer):
    """Tokens of awkward strings in any order, which cuts characters apart, and some at random."""
    runs = st.sampled_from([tokenizer.encode(each) for each in text.STRINGS])
    cut = st.builds(lambda run, at, size: run[at:][:size], runs, *[st.integers(0, 12)] * 2)
    anything = st.lists(st.integers(-1, tokenizer.vocab_size + 2), max_size=2)
    return [token for run in data.draw(st.lists(cut | anything, max_size=5)) for token in run]


@pytest.mark.parametrize("name", NAMES)
@hypothesis.settings(max_examples=150)
@hypothesis.given(data=st.data())
def test_pieces_join_to_the_whole_text_wherever_tokens_are_cut(load, name, data):
    tokenizer = load(name)
    tokens = draw_tokens(data, tokenizer)
    whole, plain = tokenizer.decode(tokens), tokenizer.decode(tokens, clean_up=False)
    known = [token for token in tokens if 0 <= token < tokenizer.vocab_size]
    by_library = tokenizer._backend.decode(known, skip_special_tokens=True)
    assert plain == by_library or (name == "llama2" and "\ufffd" in by_library)

    stream, shown = tokenizer.stream(), ""
    for cut, token in enumerate(tokens):
        head, tail, halves = tokens[:cut], tokens[cut:], tokenizer.stream()
        assert halves.add(head) == shown and shown + halves.add(tail) + halves.finish() == whole
        before = tokenizer.stream(clean_up=False).add(head)
        assert before + tokenizer.decode(tail, after=head, clean_up=False) == plain
        shown += stream.add(token)
        assert whole.startswith(shown)
    assert shown + stream.finish() == whole


@pytest.mark.parametrize("name", NAMES)
@hypothesis.settings(max_examples=150)
@hypothesis.given(data=st.data())
def test_text_ends_before_the_first_stop_string(load, name, data):
    tokenizer = load(name)
    tokens = draw_tokens(data, tokenizer)
    whole = tokenizer.decode(tokens)
    spans = st.tuples(st.integers(0, len(whole)), st.integers(1, 6), st.sampled_from(["", "§"]))
    stops = [whole[at:][:size] + end or "§" for at, size, end in data.draw(st.lists(spans))]
    ends = (whole[:end] for end in range(len(whole) + 1))
    first = next((head for head in ends if head.endswith(tuple(stops))), None)
    expected = whole
    if first is not None:
        expected = first[: -max(len(stop) for stop in stops if first.endswith(stop))]

    stream = tokenizer.stream(stop=stops)
    assert "".join(map(stream.add, tokens)) + stream.finish() == expected
    assert stream.stopped == (first is not None)
    assert tokenizer.decode(tokens, stop=stops) == expected


def test_text_is_shown_as_soon_as_it_is_settled(load):
    tokenizer = load("llama2")
    stream = tokenizer.stream(stop="ox!")
    pieces = [stream.add(token) for token in tokenizer.encode("red fox語 fox! red")]
    assert pieces == ["", "red", " f", "", "", "ox語", " f", "", ""]
    assert stream.tokens == tokenizer.encode("red fox語 fox!")


def test_a_cut_character_spoils_no_other(load):
    tokenizer = load("llama2")
    assert tokenizer.decode(tokenizer.encode("fox\n語🦊")[:-1]) == "fox\n語\ufffd"


def test_a_continuation_keeps_its_leading_space(load):
    tokenizer = load("llama2")
    fox = tokenizer.encode("fox", special=False)
    assert tokenizer.decode(fox, after=[*tokenizer.encode("red</s>"), -1]) == " fox"
    assert tokenizer.decode(fox, after=tokenizer.encode("")) == tokenizer.decode(fox) == "fox"


@pytest.mark.parametrize("name", NAMES)
def test_spellings_have_the_word_with_and_without_a_space(load, name):
    tokenizer = load(name)
    before = tokenizer.encode("red", special=False)
    for word in ("Hund", " Hund"):
        found = [tokenizer.decode(ids, after=before) for ids in tokenizer.spellings(word)]
        assert sorted(found) == [" Hund", "Hund"]
    assert tokenizer.encode("red Hund", special=False)[len(before) :] in tokenizer.spellings("Hund")


@pytest.mark.hub
def test_bans_and_stops_from_strings_on_t5(load):
    tokenizer, model = load(references.T5), jd.models.load_model(references.T5)
    prompts = [tokenizer.encode("translate English to German: The dog is big.")] * 3
    words, key = tokenizer.spellings("Hund"), jax.random.key(0)
    processors = [jd.BannedWords([[], words, []]), jd.StopSequences([[], [], words])]
    options = {"max_new_tokens": 12, "eos": tokenizer.eos, "processors": processors}
    output = jd.generate(key, model, prompts, jd.SamplingParams(temperature=0), **options)
    free, banned, stopped = map(tokenizer.decode, output.tokens)
    assert (free, stopped) == ("Der Hund ist groß.", "Der Hund") and "Hund" not in banned.split()


def test_bad_arguments_are_named(load):
    tokenizer = load("llama2")
    assert tokenizer.spellings("</s>") == [[2]]
    for call, message in [
        (lambda: tokenizer.decode([[5], [6]]), "one row"),
        (lambda: tokenizer.decode([5], after="red"), "after must be"),
        (lambda: tokenizer.stream(stop=["a", ""]), "none empty"),
        (lambda: tokenizer.spellings(["red", ""]), "cannot spell"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
