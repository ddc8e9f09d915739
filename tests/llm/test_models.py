"""`LLM` on each kind of model and drafter, against the whole loops."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from benchmarks import random_drafters
from jaxdecode.llm import engine
from jaxdecode.loops import costs
from tests import decoders, folders, toys
from tests.marks import slow

KEY, PARAMS = jax.random.key(0), jd.SamplingParams(temperature=0.9, top_k=5)
PROMPTS = [[3, 9, 4, 3, 9] * 7, [5], [3, 9, 4, 3, 9] * 4 + [1], [2, 2]]


def assert_as_generate(model, drafter=None, prompts=PROMPTS, **options):
    answers = jd.LLM(model, drafter=drafter).generate(KEY, prompts, PARAMS, **options)
    expected = jd.generate(KEY, model, prompts, PARAMS, **options)
    assert [each.tokens for each in answers] == expected.tokens.tolist()
    return answers


def test_a_users_decoder_with_scanned_layers_and_a_window_is_paged():
    model = jd.from_decoder(decoders.scanned, decoders.weights(), head=decoders.head)
    assert assert_as_generate(model, max_new_tokens=9)[2].cached_tokens == 16


def test_an_encoder_decoder():
    assert_as_generate(jd.models.random_model(KEY, toys.TINY_T5), max_new_tokens=9)


def test_a_model_with_a_cache_of_its_own():
    assert_as_generate(toys.trigram(toys.random_table(10)), prompts=PROMPTS * 9, max_new_tokens=9)


def test_guidance():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)
    assert_as_generate(
        model, max_new_tokens=9, processors=[jd.Guidance(2.0, negative_prompts=[[5]])]
    )


@pytest.mark.parametrize("kind", ["eagle", slow("model")])
def test_a_drafter_with_a_cache_drafts_the_same_from_shared_and_lost_pages(kind):
    model = jd.models.random_model(KEY, toys.TINY_LLAMA | {"max_position_embeddings": 256})
    drafter = jd.ModelDrafter(jax.tree.map(lambda weight: 0.9 * weight, model))
    if kind == "eagle":
        drafter = random_drafters.eagle(model, toys.TINY_LLAMA, 12, 50)
    llm, options = jd.LLM(model, drafter=drafter, cache_tokens=128), {"max_new_tokens": 32}
    first = llm.generate(KEY, PROMPTS, PARAMS, **options)
    # The answer's pages hold no hidden states, so EAGLE's next turn must not take them.
    [turn] = llm.generate(KEY, PROMPTS[1:2], PARAMS, **options)
    prompts = [PROMPTS[1] + turn.tokens, *PROMPTS[1:]]
    for given, answers in [
        (PROMPTS, first),
        (prompts, llm.generate(KEY, prompts, PARAMS, **options)),
    ]:
        padded = np.array([each + [-1] * (35 - len(each)) for each in given])
        expected = jd.speculative_generate(KEY, model, drafter, padded, PARAMS, **options)
        assert [each.tokens for each in answers] == expected.tokens.tolist()
        assert [each.target_calls for each in answers] == expected.target_calls.tolist()
        assert expected.accepted.sum().item() > 10
    assert first[2].cached_tokens == 16


def test_auto_drafts_only_in_the_widths_where_it_pays(monkeypatch):
    def seconds(method, state, lengths, run):
        run(method, state := jax.tree.map(jnp.copy, state), np.int32(0))
        return np.array([[1 + length * (0.01 if widths[-1] == 1 else 9) for length in lengths]])

    def spy(self, width, steps):
        widths.append(width)
        return original(self, width, steps)

    widths, original = [], engine.Engine._step_without_pages
    monkeypatch.setattr(engine.Engine, "_step_without_pages", spy)
    monkeypatch.setattr(costs, "time_steps", seconds)
    monkeypatch.setattr(costs, "_measured", {})
    table = 100 * np.eye(10, dtype=np.float32)[np.arange(1, 11) % 10]
    llm = jd.LLM(toys.trigram(np.tile(table, (10, 1, 1))), drafter=jd.PromptLookup())
    prompt = [*range(10), 0, 1]
    requests = [jd.Request(prompt, max_new_tokens=new) for new in [9] * 5 + [60]]
    *crowd, last = llm.generate(KEY, requests, drafts="auto")
    assert last.tokens == [(2 + i) % 10 for i in range(60)]
    assert [each.target_calls for each in crowd] == [8] * 5 and last.target_calls < 25


def test_a_long_prompt_and_a_long_answer_fit_a_fixed_length_one_after_the_other():
    table = toys.random_table(10)[0]
    model = jd.from_forward(lambda table, tokens: table[tokens], table, max_length=16)
    cases = [([1] * 14, 3), ([2], 16)]
    requests = [jd.Request(prompt, key=KEY, max_new_tokens=new) for prompt, new in cases]
    for answer, (prompt, new) in zip(jd.LLM(model).generate(KEY, requests), cases, strict=True):
        assert [answer.tokens] == jd.generate(
            KEY, model, [prompt], max_new_tokens=new
        ).tokens.tolist()


def test_beams_share_a_paged_prompt():
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)
    answers = jd.LLM(model).generate(None, PROMPTS, num_beams=3, num_samples=2, max_new_tokens=9)
    expected = jd.beam_search(model, PROMPTS, num_beams=3, top_n=2, max_new_tokens=9)
    assert [[each.tokens for each in best] for best in answers] == expected.tokens.tolist()
    np.testing.assert_allclose([[x.score for x in best] for best in answers], expected.scores, 1e-4)
    assert answers[2][0].cached_tokens == 16


def test_a_folder_brings_its_tokenizer_and_settings_which_a_call_overrides(tmp_path):
    settings = {"do_sample": False, "repetition_penalty": 5.0, "max_new_tokens": 7}
    (folders.write(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    llm, config = jd.LLM(tmp_path), jd.models.load_generation_config(tmp_path)
    prompt = llm.tokenizer.encode("w1 w2")
    own = config.arguments([prompt]) | {"eos": []}
    for given in ({}, {"processors": [jd.Penalties(repetition=0.2)], "params": PARAMS}):
        [answer] = llm.generate(KEY, ["w1 w2"], eos=[], **given)
        expected = jd.generate(KEY, llm.model, [prompt], **own | given).tokens[0].tolist()
        assert (answer.tokens, answer.prompt_tokens) == (expected, prompt)
        assert answer.text == llm.tokenizer.decode(expected, after=prompt)
    with pytest.raises(TypeError, match="dtype is for loading"):
        jd.LLM(llm.model, dtype="bfloat16")
