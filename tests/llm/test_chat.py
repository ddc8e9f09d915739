"""Reasoning, tools and grammars, with a model that says what each test tells it to."""

import json
import re

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.text.reasoning import Reasoning
from jaxdecode.text.tool_calls import ToolCall
from tests import folders
from tests.references import text

KEY, GREEDY, ROOM = jax.random.key(0), jd.SamplingParams(temperature=0), 256
ADDED = {"<think>": False, "</think>": False, "<tool_call>": False, "</tool_call>": False}
ADDED |= dict.fromkeys(["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"], True)
ADDED |= dict.fromkeys(["<|tool_call>", "<tool_call|>", '<|"|>'], True)
VOCAB = len(text.llama2_tokenizer()["model"]["vocab"]) + len(ADDED)
WEATHER = {"type": "object", "properties": {"city": {"$ref": "#/$defs/city"}}, "required": ["city"]}
WEATHER["$defs"] = {"city": {"enum": ["Oslo", "Rome"]}}
DAYS = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 3}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"name": "days", "parameters": DAYS},
]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
OSLO, DAY = ToolCall("weather", {"city": "Oslo"}), ToolCall("days", {"n": 2})


@pytest.fixture
def speaker(tmp_path):
    """An `LLM` that wants to say a script and then EOS. `mark` is in its template, for tools."""

    def speaker(script, mark="<tool_call>", prompt="", drafter=None, **chat):
        template = "{% if tools %}T{% endif %}{# " + mark + " #}{{ messages[0].content }}" + prompt
        path = text.write_llama2(tmp_path, chat_template=template) / "tokenizer.json"
        data = json.loads(path.read_text())
        data["added_tokens"] += [
            data["added_tokens"][0] | {"id": i, "content": content, "special": special}
            for i, (content, special) in enumerate(ADDED.items(), VOCAB - len(ADDED))
        ]
        path.write_text(json.dumps(data))
        tokenizer = jd.models.load_tokenizer(tmp_path)
        start = len(tokenizer.encode_chat("a", tools=chat.get("tools"))) - 1
        tokens = [0] * start + tokenizer.encode(f"\n{script}", special=False)[2:]  # No first space.
        wanted = jnp.array(tokens + [tokenizer.eos[0]] * (2 * ROOM - len(tokens)))
        llm = jd.LLM(jd.from_step(say, wanted, rewind=keep), tokenizer, drafter=drafter)
        chat = {"params": GREEDY, "max_new_tokens": ROOM} | chat
        [answer] = llm.chat(KEY, ["a"], **chat)
        events = list(llm.stream(KEY, [[{"role": "user", "content": "a"}]], **chat))
        assert "".join(event.text for event in events) == answer.text
        assert "".join(event.reasoning for event in events) == (answer.reasoning or "")
        assert events[-1].answer == answer
        return answer

    return speaker


def say(wanted, token, position, cache):
    """Failing that it would end, and it would sooner say anything than start to reason."""
    choices = jnp.array([wanted[position], 2, VOCAB - len(ADDED)])
    return jnp.zeros(VOCAB).at[choices].add(jnp.array([9.0, 1.0, -1.0])), cache


def keep(cache, count):
    return cache


@pytest.mark.parametrize(
    ("prompt", "script", "reasoning", "said"),
    [
        ("", "<think>\nred fox\n</think>\n\nyes", "red fox", "yes"),
        ("<think>\n", "red fox</think>yes", "red fox", "yes"),
        ("", "<think>never ends", "never ends", ""),
        ("", "<thin ice", None, "<thin ice"),
        ("", "no <think>a</think>", None, "no <think>a</think>"),
        ("<think>\n\n</think>\n\n", "yes", None, "yes"),
    ],
)
def test_reasoning_is_split_from_the_answer(speaker, prompt, script, reasoning, said):
    answer = speaker(script, prompt=prompt)
    assert (answer.reasoning, answer.text) == (reasoning, said)


def test_the_label_of_gemmas_reasoning_is_no_part_of_it():
    reasoning, whole = Reasoning("<|channel>", "<channel|>", None, False), "thought\nthough so"
    whole = f"<|channel>{whole}<channel|>yes"
    assert reasoning.split(whole, is_whole=True) == ("though so", "yes")
    for end in range(len(whole)):
        assert "though so".startswith(reasoning.split(whole[:end], is_whole=False)[0] or "")


@pytest.mark.parametrize("drafter", [None, jd.PromptLookup()], ids=["plain", "drafts"])
def test_a_budget_ends_reasoning_and_nothing_else(speaker, drafter):
    def split(script, **more):
        answer = speaker(script, drafter=drafter, **more)
        return answer.reasoning, answer.text

    assert split("<think>abababab", thinking_budget=5) == ("ababa", "ab")
    assert split("abababab", thinking_budget=5, prompt="<think>") == ("ababa", "ab")
    assert split("<think>abc", thinking_budget=0) == ("", "bc")
    assert split("<think>a</think>bcdefg", thinking_budget=3) == ("a", "bcdefg")
    assert split("abcdefg", thinking_budget=3) == (None, "abcdefg")


@pytest.mark.parametrize("drafter", [None, jd.PromptLookup()], ids=["plain", "drafts"])
def test_a_grammar_starts_after_the_reasoning(speaker, drafter):
    options = {"grammar": jd.text.Grammar.from_regex("[0-9]{2}"), "drafter": drafter}
    answer = speaker("<think>no no no</think>\n\n42", **options)
    assert (answer.reasoning, answer.text) == ("no no no", "42")
    for script, more in [("words", {}), ("<think>no", {"thinking_budget": 6})]:
        answer = speaker(script, **options, **more)  # The second wants to end while it reasons.
        assert re.fullmatch("[0-9]{2}", answer.text)
        assert answer.finish_reason == jd.FinishReason.EOS


@pytest.mark.parametrize(
    ("mark", "script", "said", "calls"),
    [
        ("<tool_call>", f"Sure.\n<tool_call>\n{CALL}\n</tool_call>", "Sure.", [OSLO]),
        ("<tool_call>", f"<think>a</think><tool_call>{CALL}</tool_call>\n", "", [OSLO]),
        ("<tool_call>", f"<tool_call>{CALL}</tool_call>or<tool_call>{CALL}", "", [OSLO, OSLO]),
        ("<tool_call>[", f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", [OSLO, OSLO]),
        (
            "<tool_call>",
            "<tool_call>\n<function=days>\n<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
            "",
            [DAY],
        ),
        (
            "<|tool_call>",
            'A<|tool_call>call:weather{city:<|"|>{a:"b"}<|"|>,at:[{x:None}]}<tool_call|>'
            "<|tool_call>call:days{n:2}<tool_call|>",
            "A",
            [ToolCall("weather", {"city": '{a:"b"}', "at": [{"x": None}]}), DAY],
        ),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{CALL}]", "", [OSLO]),
        ("[TOOL_CALLS]", 'Hm[TOOL_CALLS]days[ARGS]{"n": 2}', "Hm", [DAY]),
        ("", '{"name": "days", "parameters": {"n": 2}}', "", [DAY]),
        ("", f"<|python_tag|>{CALL}; {CALL}", "", [OSLO, OSLO]),
        ("", '{"name": "Ada"}', '{"name": "Ada"}', []),
        ("<tool_call>", f"a <tool_call>{CALL[:-1]}", f"a <tool_call>{CALL[:-1]}", []),
        ("<tool_call>", "a < b ", "a < b ", []),
    ],
)
def test_tool_calls_come_back_parsed(speaker, mark, script, said, calls):
    answer = speaker(script, mark, tools=TOOLS)
    assert (answer.text, answer.tool_calls) == (said, calls)


@pytest.mark.parametrize("mark", ["<tool_call>", "[TOOL_CALLS]", ""])
def test_a_forced_call_fits_its_schema(speaker, mark):
    for choice, script in [("weather", "no"), ("days", "<think>a</think>no"), ("required", "")]:
        answer = speaker(script, mark, tools=TOOLS, tool_choice=choice)
        [call] = answer.tool_calls
        assert choice in (call.name, "required") and answer.text == ""
        jsonschema.validate(call.arguments, {"weather": WEATHER, "days": DAYS}[call.name])


def test_what_a_chat_cannot_do_is_its_error(speaker):
    assert "one of ['weather', 'days']" in speaker("", tools=TOOLS, tool_choice="rain").error
    assert "needs tools" in speaker("", tool_choice="required").error
    answer = speaker(f"<tool_call>{CALL}", tools=TOOLS, tool_choice="none")
    assert (answer.text, answer.tool_calls) == (f"<tool_call>{CALL}", [])


def test_a_stop_string_cuts_the_text_the_tokens_and_their_values(speaker):
    answer = speaker("abcdefghij", stop=["ef", "x"])
    assert (answer.text, answer.finish_reason) == ("abcd", jd.FinishReason.STOP)
    assert len(answer.tokens) == len(answer.logprobs) == 6


def test_requests_of_one_call_have_their_own_grammars_processors_and_methods(tmp_path):
    llm = jd.LLM(folders.write_speaker(tmp_path, ["a", "b", "c", "d", "</s>"]))
    ids = {letter: llm.tokenizer.encode(letter)[-1] for letter in "abcd"}
    requests = [
        "a",
        jd.Request("a", stop="d"),
        jd.Request("a", grammar=jd.text.Grammar.from_choices(["bcx"])),
        jd.Request("a", grammar=jd.text.Grammar.from_choices(["x", "b"])),
        jd.Request("a", processors=[jd.LogitBias({ids["d"]: 99.0})], max_new_tokens=2),
        jd.Request("a", processors=[jd.LogitBias({ids["c"]: 99.0, 0: 1.0})], max_new_tokens=1),
        jd.Request("b", num_beams=2, params=jd.BeamParams()),
        jd.Request("c", num_samples=2),
    ]
    *answers, samples = llm.generate(KEY, requests, GREEDY, max_new_tokens=9)
    assert [each.text for each in answers] == ["bcd", "bc", "bcx", "b", "dd", "c", "cd"]
    assert [each.text for each in samples] == ["d", "d"]
    np.testing.assert_allclose(answers[-1].score, np.mean(answers[-1].logprobs), atol=1e-6)
