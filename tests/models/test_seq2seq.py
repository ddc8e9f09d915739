"""BART and Whisper against Transformers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdecode as jd
from tests import references

KEY, CASES = jax.random.key(0), references.load("seq2seq")


def tiny(folder, name):
    case = CASES[name]
    references.write_model(folder, case["config"], references.make_tensors(case["shapes"]))
    return jd.models.load_model(folder), references.tiny_source(case["config"])


def rows(tokens):
    return [row[row >= 0].tolist() for row in np.asarray(tokens)]


@pytest.mark.parametrize("name", ["bart", "whisper"])
def test_tiny_logits_equal_transformers(tmp_path, name):
    (model, source), (first, *later) = tiny(tmp_path, name), CASES[name]["tokens"]
    if name == "bart":  # Its prompt and output have 24 places each, and not together.
        prompts, inputs = jnp.array([[*source, -1, -1]]), None
    else:
        prompts, inputs = jnp.array([[first]]), source[None]
    logits, cache = model.prefill(prompts, 24, inputs)
    found = np.vstack([logits, model.extend(jnp.array([later]), cache)[0][0]])
    np.testing.assert_allclose(found, CASES[name]["logits"], atol=2e-4)
    scored = jd.score(model, prompts, [later], inputs=inputs).logprobs[0]
    expected = jax.nn.log_softmax(jnp.array(CASES[name]["logits"]))[np.arange(4), np.array(later)]
    np.testing.assert_allclose(scored, expected, atol=2e-4)
    with pytest.raises(ValueError, match="at most 24 tokens"):
        model.prefill(prompts, 25, inputs)


def test_inputs_of_the_wrong_kind_are_named(tmp_path):
    whisper, features = tiny(tmp_path, "whisper")
    for inputs in (None, features.T[None]):
        with pytest.raises(ValueError, match=r"inputs= of shape \[batch, 6, 20\]"):
            jd.generate(KEY, whisper, [[2]], max_new_tokens=2, inputs=inputs)
    bart, _ = tiny(tmp_path, "bart")
    with pytest.raises(ValueError, match="prompts of 25 tokens"):
        jd.generate(KEY, bart, [[5] * 25], max_new_tokens=2)
    with pytest.raises(ValueError, match="does not read audio"):
        jd.models.audio_features(bart, references.CLIPS)


@pytest.mark.hub
@pytest.mark.slow
def test_bart_gives_transformers_greedy_summaries():
    name, cases = references.BART, CASES[references.BART]
    model, prompts = jd.models.load_model(name), [case["ids"] for case in cases]
    greedy = jd.models.load_generation_config(name, num_beams=1).arguments(prompts)
    assert rows(jd.generate(KEY, model, prompts, **greedy).tokens) == [c["greedy"] for c in cases]


@pytest.mark.hub
@pytest.mark.slow
def test_bart_gives_transformers_summaries():
    name, cases = references.BART, CASES[references.BART]
    model, tokenizer = jd.models.load_model(name), jd.models.load_tokenizer(name)
    prompts = [tokenizer.encode(case["article"]) for case in cases]
    assert prompts == [case["ids"] for case in cases]
    own = jd.models.load_generation_config(name).arguments(prompts)
    best = rows(jd.beam_search(model, prompts, **own).tokens[:, 0])
    assert best == [case["beams"] for case in cases]
    assert [tokenizer.decode(row) for row in best] == [case["text"] for case in cases]


@pytest.mark.hub
@pytest.mark.filterwarnings("error:jaxdecode cannot honour")
def test_whisper_gives_transformers_transcripts():
    name, cases = references.WHISPER, CASES[references.WHISPER]
    model, config = jd.models.load_model(name), jd.models.load_generation_config(name)
    features = jd.models.audio_features(model, references.CLIPS)
    np.testing.assert_allclose(features[:, ::9, :300:29], [c["features"] for c in cases], atol=1e-4)

    def assert_equal(run, prompts, tokens):
        found = [
            [*prompt, *row] for prompt, row in zip(prompts.tolist(), rows(tokens), strict=True)
        ]
        assert found == [case[run] for case in cases]

    for run, asked in {"translated": {"language": "de", "task": "translate"}, "greedy": {}}.items():
        prompts = config.whisper_prompts(model, features, **asked)
        output = jd.generate(KEY, model, prompts, inputs=features, **config.arguments(prompts))
        assert_equal(run, prompts, output.tokens)
    assert list(map(jd.models.load_tokenizer(name).decode, output.tokens)) == [
        c["text"] for c in cases
    ]
    beams = jd.models.load_generation_config(name, num_beams=3).arguments(prompts)
    assert_equal(
        "beams", prompts, jd.beam_search(model, prompts, inputs=features, **beams).tokens[:, 0]
    )
    with pytest.raises(ValueError, match=r"'elvish' is not known"):
        config.whisper_prompts(model, features, language="elvish")
