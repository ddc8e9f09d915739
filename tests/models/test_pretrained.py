"""Real models against Transformers."""

import jax
import numpy as np
import pytest

import jaxdecode as jd
from tests import references, toys
from tests.marks import slow

pytestmark = pytest.mark.hub


@pytest.mark.parametrize(
    "name", [references.GPT2, references.SMOLLM, references.T5, references.FLAN]
)
@pytest.mark.parametrize("rows", [None, slow(1)])
def test_greedy_output_equals_transformers(name, rows):
    model, tokenizer = jd.models.load_model(name), jd.models.load_tokenizer(name)
    encode = tokenizer.encode_chat if tokenizer.chat_template else tokenizer.encode
    cases = references.load("greedy")[name]
    assert [encode(case["prompt"]) for case in cases] == [case["ids"] for case in cases]
    output = jd.generate(
        jax.random.key(0),
        model,
        [case["ids"] for case in cases[:rows]],
        jd.SamplingParams(temperature=0),
        max_new_tokens=32,
    )
    for i, case in enumerate(cases[:rows]):
        length = output.lengths[i]
        assert output.tokens[i, :length].tolist() == case["tokens"]
        np.testing.assert_allclose(output.logprobs[i, :length], case["logprobs"], atol=1e-3)
        assert tokenizer.decode(output.tokens[i], clean_up=False) == case["text"]


@pytest.mark.parametrize("width", [3, *map(slow, (2, 5, 8))])
@pytest.mark.parametrize("name", [references.GPT2, references.T5])
def test_beams_equal_transformers(name, width):
    """Transformers ran each case alone. Here those of one width are a batch of mixed settings."""
    cases = [case for case in references.load("beams")[name] if case["num_beams"] == width]
    params = jd.BeamParams(
        eos=[[*case["eos"], -1, -1][:3] for case in cases],
        length_penalty=[case["length_penalty"] for case in cases],
        early_stopping=[case["early_stopping"] for case in cases],
    )
    model, prompts = jd.models.load_model(name), [case["ids"] for case in cases]
    beams = jd.beam_search(model, prompts, params, num_beams=width, max_new_tokens=20)
    for case, tokens, scores in zip(cases, np.asarray(beams.tokens), beams.scores, strict=True):
        assert [row[row >= 0].tolist() for row in tokens] == case["tokens"]
        # A negative length penalty gives scores in the hundreds, hence the relative part.
        np.testing.assert_allclose(scores, case["scores"], rtol=5e-5, atol=5e-5)


@pytest.mark.parametrize("name", [slow(references.GPT2), references.T5])
def test_loops_under_processors_equal_transformers(name):
    model, eos = jd.models.load_model(name), jd.models.load_tokenizer(name).eos
    greedy, beams = references.load("processors")[name]
    processors = [jd.MinLength(16, eos), jd.NoRepeatNgram(2), jd.Penalties(repetition=1.4)]
    options = {"max_new_tokens": 16, "processors": processors}
    given = [greedy["ids"]], jd.SamplingParams(temperature=0)
    output = jd.generate(jax.random.key(0), model, *given, eos=eos, **options)
    assert output.tokens[0].tolist() == greedy["tokens"]
    found = jd.beam_search(model, [beams["ids"]], jd.BeamParams(eos=eos), num_beams=3, **options)
    assert found.tokens[0, 0].tolist() == beams["tokens"]


@pytest.mark.slow
def test_medusa_equals_plain_greedy_decoding():
    """Random heads on the model's own projection guess near its next token, so some drafts pass."""
    model, tokenizer = (
        jd.models.load_model(references.GPT2),
        jd.models.load_tokenizer(references.GPT2),
    )
    cases, noise = references.load("greedy")[references.GPT2], np.random.default_rng(0).normal
    blocks = (noise(0, 0.002, shape).astype("f4") for shape in [(3, 1, 768, 768), (3, 1, 768)])
    heads = jd.models.MedusaHeads(*blocks, model.output_matrix)
    trees = [jd.Tree.from_choices(toys.random_choices(n, n, ranks=6)) for n in (20, 9, 16, 12)]
    output = jd.speculative_generate(
        jax.random.key(0),
        model,
        jd.MedusaDrafter(heads, jd.Tree.stack(trees)),
        [case["ids"] for case in cases],
        jd.SamplingParams(temperature=0),
        max_new_tokens=32,
        eos=tokenizer.eos,
    )
    rows = [row[row >= 0].tolist() for row in np.asarray(output.tokens)]
    assert rows == [case["tokens"] for case in cases] and output.accepted.any()


@pytest.mark.parametrize(
    ("name", "small"),
    [(references.GPT2, references.GPT2), slow(references.SMOLLM_LARGER, references.SMOLLM)],
)
def test_speculation_equals_plain_greedy_decoding(name, small):
    model, tokenizer = jd.models.load_model(name), jd.models.load_tokenizer(name)
    texts = ["Hi", "Repeat this, word for word: the old bridge will be repaired by the end of May."]
    encode = tokenizer.encode_chat if tokenizer.chat_template else tokenizer.encode
    given = (
        [encode(text * (1 if tokenizer.chat_template else 2)) for text in texts],
        jd.SamplingParams(temperature=0),
    )
    key, options = jax.random.key(0), {"max_new_tokens": 16, "eos": tokenizer.eos}
    plain = jd.generate(key, model, *given, **options)
    for drafter in (jd.ModelDrafter(jd.models.load_model(small)), jd.PromptLookup()):
        output = jd.speculative_generate(key, model, drafter, *given, **options)
        np.testing.assert_array_equal(output.tokens, plain.tokens)
        assert output.target_calls.sum() < plain.target_calls.sum()
