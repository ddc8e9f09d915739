import jax
import numpy as np
import pytest
from scipy import special

import jaxdecode as jd
from jaxdecode.contract.runner import Prefill
from tests import decoders, references, toys
from tests.decoders import GREEDY, KEY

FAMILIES = references.load("families")


def load(folder, name="qwen3_5", **options):
    """The prediction layer has the shapes of the model's layer of attention."""
    shapes = FAMILIES[name]["shapes"]
    own = {f"layers.0.{x.split('layers.1.')[1]}": s for x, s in shapes.items() if "layers.1." in x}
    own |= {f"{x}.weight": [32] for x in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    own |= {"fc.weight": [32, 64]}
    tensors = references.make_tensors(shapes | {f"mtp.{x}": shape for x, shape in own.items()})
    model = jd.models.load_model(
        references.write_model(folder, FAMILIES[name]["configs"][0], tensors)
    )
    return model, jd.models.load_mtp(folder, model, **options), tensors


def numpy_logits(tensors, embedding, hidden, tokens):
    """What follows the tokens, where the target's last hidden states are known for the first."""
    w = {
        x[4:].removeprefix("layers.0.").removesuffix(".weight"): np.float64(a)
        for x, a in tensors.items()
        if x[:4] == "mtp."
    }

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + w[name])

    def rotated(x):  # A quarter of each head turns.
        angles = np.outer(np.arange(len(x)), 1e4 ** -np.array([0, 0.5]))[:, None]
        turned = (x[..., :2] + 1j * x[..., 2:4]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag, x[..., 4:]], 2)

    while len(hidden) < len(tokens):
        following = norm(embedding[tokens[1 : len(hidden) + 1]], "pre_fc_norm_embedding")
        x = np.hstack([following, norm(hidden, "pre_fc_norm_hidden")]) @ w["fc"].T
        q, k, v = (
            (norm(x, "input_layernorm") @ w[f"self_attn.{n}_proj"].T).reshape(len(x), -1, 16)
            for n in "qkv"
        )
        query, gate = rotated(norm(q[:, ::2], "self_attn.q_norm"))[-1], q[-1, 1::2]
        scores = np.einsum("hd,khd->hk", query, rotated(norm(k, "self_attn.k_norm")).repeat(2, 1))
        seen = np.einsum("hk,khd->hd", special.softmax(scores / 4, 1), v.repeat(2, 1))
        x = x[-1] + w["self_attn.o_proj"] @ (seen * special.expit(gate)).ravel()
        gate, up = (
            w[f"mlp.{n}_proj"] @ norm(x, "post_attention_layernorm") for n in ("gate", "up")
        )
        x = x + w["mlp.down_proj"] @ (gate * special.expit(gate) * up)
        hidden = np.vstack([hidden, norm(x, "norm")])
    return embedding @ hidden[-1]


def test_its_drafts_are_numpys_best_guesses(tmp_path):
    tree = jd.Tree.from_choices([[0], [1], [2], [1, 0], [1, 1], [1, 1, 0]])
    (model, drafter, tensors), prompt = load(tmp_path, tree=tree), [3, 9, 4, 3, 9, 7]
    state, info = jd.speculative_init(KEY, model, drafter, [prompt], GREEDY, max_new_tokens=9)
    proposal = jax.device_get(jd.speculative_propose(drafter, state))
    read = jax.jit(lambda runner: runner.prefill(Prefill(np.int32([prompt]), 1)).hidden[0])
    hidden = np.float64(read(model.decoder.with_taps((-1,))))
    paths, embedding = [[*prompt, info.tokens.item()]], np.float64(model.embedding_matrix)
    for token, parent, rank in [*zip(proposal.tokens[0], tree.parents, tree.ranks, strict=True)][
        1:
    ]:
        assert token == np.argsort(-numpy_logits(tensors, embedding, hidden, paths[parent]))[rank]
        paths.append([*paths[parent], token])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_the_output_is_the_models_own(tmp_path, name):
    tree = jd.Tree.from_choices([[rank] for rank in range(30)] + [[0, 0], [1, 0]])
    (model, drafter, _), case = load(tmp_path, name, tree=tree), FAMILIES[name]
    output = jd.speculative_generate(
        KEY, model, drafter, [case["tokens"]], GREEDY, max_new_tokens=8
    )
    assert output.tokens[0].tolist() == case["greedy"] and output.accepted.any()

    def after(text):
        return np.float64(model.prefill(np.int32([text + [-1] * (6 - len(text))]), 1)[0][0])

    params = jd.SamplingParams(temperature=2.0, top_k=3)
    output = jd.speculative_generate(
        KEY, model, drafter, [[1, 2]], params, max_new_tokens=4, num_samples=4000
    )
    decoders.assert_top_3_sequences(output.tokens[0], after, [1, 2], temperature=2.0)


def test_a_model_or_a_checkpoint_with_no_such_layer_is_refused(tmp_path):
    jd.models.save_model(model := load(tmp_path)[0], tmp_path / "saved")
    with pytest.raises(ValueError, match="has no prediction layer"):
        jd.models.load_mtp(tmp_path / "saved", model)
    with pytest.raises(ValueError, match=r"must be a Qwen3\.5"):
        jd.models.load_mtp(tmp_path, jd.models.random_model(KEY, toys.TINY_LLAMA))
