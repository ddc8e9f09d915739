"""The recipes of docs/other-libraries.md, in each library's own loop. CI installs the libraries."""

import os

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxdecode as jd
from tests.test_package import RECIPES, examples

os.environ["KERAS_BACKEND"] = "jax"
keras_hub, gm = pytest.importorskip("keras_hub"), pytest.importorskip("gemma.gm")
GREEDY, PARAMS = jd.SamplingParams(temperature=0), jd.SamplingParams(temperature=0.5, top_k=3)
DRAWS = 2000


@pytest.fixture(autouse=True)
def recipes():
    names = {"__name__": "__main__"}
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.debug_key_reuse(False),
    ):
        exec(examples(RECIPES), names)
        yield names


def assert_drawn_by_params(tokens, logits):
    logits = np.asarray(logits, np.float64)
    kept = np.argsort(-logits)[:3]
    counts = np.bincount(tokens, minlength=len(logits))[kept]
    assert counts.sum() == DRAWS
    assert stats.chisquare(counts, DRAWS * special.softmax(logits[kept] / 0.5)).pvalue > 1e-3


def test_keras_hub(recipes):
    pytest.importorskip("keras").utils.set_random_seed(0)
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 16, "intermediate_dim": 16}
    backbone = keras_hub.models.GPT2Backbone(vocabulary_size=20, max_sequence_length=8, **sizes)
    table = backbone.token_embedding.embeddings
    table.assign(table * 8)  # So that the logits differ enough to tell temperatures apart.
    model = keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)
    ids = np.tile(np.int32([3, 4, 0, 0, 0, 0]), (DRAWS, 1))
    prompts = {"token_ids": ids, "padding_mask": ids > 0}

    def generate(sampler=None):
        if sampler is not None:
            model.compile(sampler=sampler)
        return model.generate(prompts, stop_token_ids=None)["token_ids"]

    np.testing.assert_array_equal(generate(recipes["KerasSampler"](GREEDY)), generate("greedy"))
    tokens = generate(recipes["KerasSampler"](PARAMS, seed=0))
    assert_drawn_by_params(tokens[:, 2], model(prompts)[0, 1])
    assert (generate() != tokens).any()  # The seed has moved on.


def test_gemma(recipes):
    model, tokenizer = gm.testing.DummyGemma(), gm.testing.DummyTokenizer()
    prompt = np.array([tokenizer.encode("hello world", add_bos=True)])
    weights = model.init(jax.random.key(0), prompt)["params"]
    weights = jax.tree.map(lambda weight: 4 * weight, weights)
    sampler = gm.text.Sampler(
        model=model,
        params=weights,
        tokenizer=tokenizer,
        cache_length=12,
        max_out_length=4,
        pad_length=None,
    )

    def generate(sampling, rows):
        options = {"sampling": sampling, "rng": 0, "return_state": True, "max_new_tokens": 4}
        return np.asarray(sampler.sample(["hello world"] * rows, **options).state.predicted_tokens)

    ours = recipes["GemmaSampling"]
    np.testing.assert_array_equal(generate(ours(GREEDY), 2), generate(gm.text.Greedy(), 2))
    logits = model.apply({"params": weights}, prompt).logits[0, -1]
    assert_drawn_by_params(generate(ours(PARAMS), DRAWS)[:, 0], logits)
