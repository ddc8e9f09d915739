import json

import jax
import numpy as np
import pytest

import jaxdecode as jd
from tests import folders, references


def with_settings(folder, settings):
    (folders.write(folder) / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", references.load("seq2seq")["settings"])
def test_settings_give_transformers_tokens(tmp_path, case):
    config = jd.models.load_generation_config(with_settings(tmp_path, case["settings"]))
    model, prompts = jd.models.load_model(tmp_path), [case["prompt"]]
    if config.num_beams > 1:
        tokens = jd.beam_search(model, prompts, **config.arguments(prompts)).tokens[0]
    else:
        tokens = jd.generate(jax.random.key(0), model, prompts, **config.arguments(prompts)).tokens
    assert [row[row >= 0].tolist() for row in np.asarray(tokens)] == case["tokens"]


def test_sampling_has_transformers_defaults_and_takes_overrides(tmp_path):
    settings = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "eta_cutoff": 0.01}
    with_settings(tmp_path, settings | {"num_return_sequences": 3, "max_new_tokens": 9})
    arguments = jd.models.load_generation_config(tmp_path).arguments([[1, 2]])
    expected = jd.SamplingParams(temperature=0.6, top_k=50, top_p=0.9, eta=0.01)
    jax.tree.map(np.testing.assert_array_equal, arguments["params"], expected)
    assert (arguments["num_samples"], arguments["max_new_tokens"]) == (3, 9)
    config = jd.models.load_generation_config(tmp_path, do_sample=None, max_length=7)
    arguments = config.arguments([[1, 2]])
    assert (arguments["params"].temperature, arguments["max_new_tokens"]) == (0, 5)
    with pytest.raises(ValueError, match="max_length=7 leaves no room"):
        config.arguments([[1] * 7])
    with pytest.raises(TypeError, match="temprature is not a setting"):
        jd.models.load_generation_config(tmp_path, temprature=1)


def test_an_older_model_keeps_its_settings_in_its_config(tmp_path):
    path = folders.write(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_beams": 5}))
    config = jd.models.load_generation_config(tmp_path)
    assert (config.num_beams, config.unsupported) == (5, ())
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        jd.models.load_generation_config(tmp_path)


def test_what_cannot_be_honoured_is_named(tmp_path):
    active = {"do_sample": True, "force_words_ids": 2, "penalty_alpha": 0.6, "new_trick": "on"}
    idle = {"guidance_scale": 1.0, "diversity_penalty": 0.0, "use_cache": True, "pad_token_id": 3}
    with pytest.warns(UserWarning, match="force_words_ids=2, penalty_alpha=0.6, new_trick='on'"):
        config = jd.models.load_generation_config(
            with_settings(tmp_path, active | idle), num_beams=4
        )
    assert config.unsupported == tuple(active)


@pytest.mark.parametrize(
    "setting",
    [
        {"num_beams": 0},
        {"max_length": "9"},
        {"top_p": 2},
        {"temperature": "hot"},
        {"do_sample": "no"},
        {"suppress_tokens": 3},
    ],
)
def test_a_bad_value_is_named(tmp_path, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        jd.models.load_generation_config(with_settings(tmp_path, {"do_sample": True} | setting))
