"""`LLM` on each kind of model and drafter, against the whole loops."""

import json

import jax
import numpy as np
import pytest

import jaxdecode as jd
from benchmarks import random_drafters
from tests import decoders, folders, toys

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


def test_eagle_and_auto(pretend_costs):
    model = jd.models.random_model(KEY, toys.TINY_LLAMA)
    assert_as_generate(
        model, random_drafters.eagle(model, toys.TINY_LLAMA, 6, 50), max_new_tokens=9
    )
    llm = jd.LLM(model, drafter=jd.PromptLookup())
    [answer] = llm.generate(KEY, PROMPTS[:1], PARAMS, max_new_tokens=9, drafts="auto")
    expected = jd.generate(KEY, model, PROMPTS[:1], PARAMS, max_new_tokens=9)
    assert [answer.tokens] == expected.tokens.tolist()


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
