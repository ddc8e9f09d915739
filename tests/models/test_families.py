"""Models with recurrent layers, experts or shared caches, and adapters, against Transformers."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxdecode as jd
from jaxdecode.models.architectures import experts
from tests import references, toys
from tests.marks import slow

FAMILIES, ADAPTERS, TINY = map(references.load, ("families", "adapters", "tiny"))
NAMES, KEY = sorted(FAMILIES.keys() - {"transformers"}), jax.random.key(0)
GREEDY = jd.SamplingParams(temperature=0)


def parts(name):
    return FAMILIES[name]["configs"][0], references.make_tensors(FAMILIES[name]["shapes"])


def load(folder, name, **options):
    return jd.models.load_model(references.write_model(folder, *parts(name)), **options)


def assert_same_weights(model, other):
    assert model.decoder.weights.structure == other.decoder.weights.structure
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(model), jax.tree.leaves(other))


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_beams_equal_transformers(tmp_path, name):
    case, model = FAMILIES[name], load(tmp_path, name)
    beams = jd.beam_search(model, [case["tokens"], [1]], num_beams=3, max_new_tokens=8)
    assert beams.tokens[0].tolist() == case["beams"]
    expected = jax.nn.log_softmax(np.float32(case["last_logits"][-1]))[beams.tokens[0, :, 0]]
    np.testing.assert_allclose(beams.logprobs[0, :, 0], expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_method_gives_transformers_greedy_tokens(tmp_path, name):
    case, model = FAMILIES[name], load(tmp_path, name)
    prompts, options = [case["tokens"]], {"max_new_tokens": 8}
    logits, cache = model.prefill(jnp.array(prompts)[:, :-2], 3)
    later = model.extend(jnp.array(prompts)[:, -2:], cache)[0]
    np.testing.assert_allclose(np.r_[logits, later[0]], case["last_logits"], atol=2e-4)
    assert jd.generate(KEY, model, prompts, GREEDY, **options).tokens[0].tolist() == case["greedy"]
    tree = jd.Tree.from_choices([[rank] for rank in range(40)] + [[0, 0]])
    for drafter in (jd.MedusaDrafter(toys.random_heads(32, 40), tree), jd.ModelDrafter(model)):
        [answer] = jd.LLM(model, drafter=drafter).generate(KEY, prompts, GREEDY, **options)
        assert answer.tokens == case["greedy"] and answer.target_calls < 7
    jd.from_decoder(model.decoder.apply, model._architecture)  # Its tokens meet nowhere else.


@pytest.mark.parametrize("name", [slow("qwen3_5_moe"), slow("gemma4"), slow("gemma4_moe")])
def test_on_a_mesh(tmp_path, name):
    model = load(tmp_path, name, mesh=jax.make_mesh((2, 2), ("data", "model")))
    prompts = [FAMILIES[name]["tokens"], [1]]
    output = jd.generate(KEY, model, prompts, GREEDY, max_new_tokens=8)
    [answer, _] = jd.LLM(model).generate(KEY, prompts, GREEDY, max_new_tokens=8)
    assert np.asarray(output.tokens)[0].tolist() == answer.tokens == FAMILIES[name]["greedy"]


@pytest.mark.parametrize("name", NAMES)
def test_each_form_of_its_files_gives_the_same_model_and_is_saved_as_it_came(tmp_path, name):
    (config, tensors), model = parts(name), load(tmp_path, name)
    jd.models.save_model(model, tmp_path / "saved")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    expected = {key.replace(".language_model.", "."): x for key, x in tensors.items()}
    jax.tree.map(np.testing.assert_array_equal, saved, expected)

    references.write_model(tmp_path, FAMILIES[name]["configs"][1], tensors)
    assert_same_weights(jd.models.load_model(tmp_path), model)
    if config["model_type"].endswith("_text"):  # As it is published, with parts that we leave out.
        whole = {"model_type": config["model_type"].removesuffix("_text")}
        whole["text_config"] = config | {"eos_token_id": 3}
        others = ["model.visual.pos_embed.weight", "mtp.fc.weight", "model.audio_tower.bias"]
        others += ["model.layers.4.self_attn.k_proj.weight"] * (name == "gemma4")
        references.write_model(tmp_path, whole, tensors | dict.fromkeys(others, np.ones(1, "f4")))
        assert_same_weights(published := jd.models.load_model(tmp_path), model)
        assert published.eos == (3,)
        with pytest.raises(FileExistsError, match="also reads images"):
            jd.models.save_model(model, tmp_path)


def test_experts_load_from_one_tensor_or_from_many(tmp_path):
    (config, tensors), model = parts("qwen3_moe"), load(tmp_path, "qwen3_moe")
    for prefix in (f"model.layers.{layer}.mlp.experts" for layer in (0, 2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{i}.{name}_proj.weight") for i in range(6)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": np.hstack([gate, up]), f"{prefix}.down_proj": down}
    references.write_model(tmp_path, config, tensors)
    assert_same_weights(jd.models.load_model(tmp_path), model)


@pytest.mark.parametrize("tokens", [2, 3, 7, 50])
def test_experts_use_only_those_that_are_chosen_however_uneven(tokens, monkeypatch):
    monkeypatch.setattr(experts, "_free_tokens", lambda: 4)
    monkeypatch.setattr(experts, "_BYTES_AT_ONCE", 1000)
    rng = np.random.default_rng(0)
    first, second, x = (
        rng.normal(size=s).astype("f4") for s in [(5, 2, 3, 8), (5, 8, 3), (tokens, 8)]
    )
    first[2] = second[2] = np.nan
    chosen = np.stack([np.full(tokens, 3), rng.choice([0, 1, 4], tokens, p=[0.8, 0.1, 0.1])], 1)
    shares = rng.random((tokens, 2), "f4")
    gate, up = np.einsum("tw,tkpiw->ptki", np.float64(x), first[chosen])
    expected = np.einsum("tk,tki,tkwi->tw", shares, np.maximum(gate, 0) * up, second[chosen])
    layer = experts.Experts(first, second, "relu")
    found = jax.jit(type(layer).__call__)(layer, x[None], shares[None], np.int32(chosen)[None])
    np.testing.assert_allclose(found[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("qwen3_5", {"layer_types": ["mamba", "full_attention"]}, "mamba"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "7 experts for each token"),
        ("qwen3_moe", {"num_experts": 5}, "has shape"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no cache to read"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window in"),
    ],
)
def test_what_would_give_wrong_logits_is_named(tmp_path, name, change, message):
    config, tensors = parts(name)
    with pytest.raises(ValueError, match=message):
        jd.models.load_model(references.write_model(tmp_path, config | change, tensors))


def adapted(folder, name, settings=(), change=lambda tensors: tensors):
    case, base = ADAPTERS[name], TINY[ADAPTERS[name]["base"]]
    references.write_model(folder, base["configs"][0], references.make_tensors(base["shapes"]))
    (adapter := folder / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps(case["config"] | dict(settings)))
    save_file(
        change(references.make_tensors(case["shapes"])), adapter / "adapter_model.safetensors"
    )
    return jd.models.load_model(folder, adapter=adapter), base["tokens"]


@pytest.mark.parametrize("name", sorted(ADAPTERS.keys() - {"transformers"}))
def test_an_adapter_gives_pefts_logits(tmp_path, name):
    model, tokens = adapted(tmp_path, name)
    logits = model.prefill(jnp.array([tokens]), 1)[0]
    np.testing.assert_allclose(logits[0], ADAPTERS[name]["last_logits"][-1], atol=5e-4)


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"peft_type": "IA3"}, dict, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, dict, "pissa"),
        ({"alora_invocation_tokens": [3]}, dict, "alora_invocation_tokens"),
        ({"lora_alpha": "big"}, dict, "lora_alpha"),
        ({}, lambda x: {}, "holds no tensors"),
        ({}, lambda x: {k.replace("layers.1", "layers.7"): v for k, v in x.items()}, "layers.7"),
        ({}, lambda x: {k: v for k, v in x.items() if "lora_B" not in k}, "is damaged"),
        ({}, lambda x: {k: v[..., :1].copy() for k, v in x.items()}, "for another model"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path, settings, change, message):
    with pytest.raises(ValueError, match=message):
        adapted(tmp_path, "DoRA", settings, change)
