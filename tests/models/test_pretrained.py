"""Real models against Transformers."""

import jax
import numpy as np
import pytest

import jaxdecode as jd
from tests import references

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("name", [references.GPT2, references.SMOLLM])
def test_greedy_output_equals_transformers(name):
    model, tokenizer = jd.models.load_model(name), jd.models.load_tokenizer(name)
    encode = tokenizer.encode_chat if tokenizer.chat_template else tokenizer.encode
    cases = references.load("greedy")[name]
    assert [encode(case["prompt"]) for case in cases] == [case["ids"] for case in cases]
    for batch in (cases[:1], cases):
        output = jd.generate(
            jax.random.key(0),
            model,
            [case["ids"] for case in batch],
            jd.SamplingParams(temperature=0),
            max_new_tokens=32,
            eos=tokenizer.eos,
        )
        for i, case in enumerate(batch):
            length = output.lengths[i]
            assert output.tokens[i, :length].tolist() == case["tokens"]
            np.testing.assert_allclose(output.logprobs[i, :length], case["logprobs"], atol=1e-3)
            assert tokenizer.decode(output.tokens[i]) == case["text"]
