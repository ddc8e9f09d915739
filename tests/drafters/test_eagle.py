import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy import special

import jaxdecode as jd
from jaxdecode.training.eagle import unrolled
from jaxdecode.training.passages import Passages
from tests import decoders, eagles, toys
from tests.decoders import GREEDY, KEY, PROMPTS, VOCAB, WIDTH

WEIGHTS = decoders.weights()
MODEL = jd.from_decoder(eagles.tapped, WEIGHTS, head=decoders.head)
TOKEN_IDS = [0, 1, 3, 4, 5, 7, 8, 9, 10]
PAPERS_TAPS = (2, 1, 0)  # Layers 2, L // 2 and L - 3, of 3.
FIXED = jd.Tree.from_choices(
    [*([rank] for rank in range(9)), [0, 0], [0, 1], [2, 0], [2, 3], [0, 1, 0], [2, 3, 1]]
)


def load(folder, tree=None, prefix="midlayer.", tensors=(), taps=PAPERS_TAPS, **settings):
    config, saved = eagles.checkpoint(WIDTH, 3 * WIDTH, VOCAB, TOKEN_IDS, prefix)
    config, saved = config | settings, saved | dict(tensors)
    eagles.write(folder, config, saved := {k: v for k, v in saved.items() if v is not None})
    matrices = {"embedding": WEIGHTS["tokens"], "output_matrix": WEIGHTS["head"].T}
    drafter = jd.models.load_eagle(folder, MODEL, tree=tree, **matrices)

    def logits(text, drafts=()):
        hidden = eagles.hidden_states(WEIGHTS, text[:-1], taps)
        return eagles.logits(config, saved, *matrices.values(), hidden, [*text, *drafts])

    return drafter, logits


def proposals(drafter, steps=5):
    """Each row's text, and the paths of its drafts, at each step."""
    state, _ = jd.speculative_init(KEY, MODEL, drafter, PROMPTS, GREEDY, max_new_tokens=25)
    for _ in range(steps):
        proposal = jd.speculative_propose(drafter, state)
        rows = zip(PROMPTS, state.output.tokens.tolist(), strict=True)
        for row, (prompt, output) in enumerate(rows):
            paths, tokens = [()], proposal.tokens[row].tolist()
            for token, parent in zip(tokens[1:], proposal.parents[row, 1:].tolist(), strict=True):
                paths.append((*paths[parent], token))
            yield prompt + [token for token in output if token >= 0], paths[1:]
        state, _ = jd.speculative_step(MODEL, drafter, state, proposal=proposal)
    assert state.output.accepted.sum() > 3  # So the cache has taken in accepted drafts too.


OTHER_LAYOUT = {
    "prefix": "layers.0.",
    "tensors": {"embed_tokens.weight": np.asarray(decoders.weights(1)["tokens"])},
    "norm_before_residual": True,
    "eagle_aux_hidden_state_layer_ids": [0, 2, 1],
    "taps": [0, 2, 1],
    "norm_before_fc": True,
    "sliding_window": 2,
    "use_sliding_window": False,
}
GAINS = np.random.default_rng(0).uniform(0.2, 2, (3, WIDTH)).astype("f4")
OTHER_LAYOUT["tensors"]["input_norm.weight"] = GAINS.ravel()
SPECFORGE = {
    "tensors": {"lm_head.weight": None} | {f"fc_norm.{i}.weight": GAINS[i] for i in range(3)},
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]},
    "taps": [1, 2, 1],
    "fc_norm": True,
    "norm_output": True,
    "sliding_window": 3,
}


@pytest.mark.parametrize(
    "layout", [{}, OTHER_LAYOUT, SPECFORGE], ids=["midlayer", "layers.0", "SpecForge"]
)
def test_a_fixed_tree_holds_numpys_guesses(tmp_path, layout):
    drafter, logits = load(tmp_path, FIXED, **layout)
    for text, paths in proposals(drafter):
        for path, choice in zip(paths, FIXED.choices, strict=True):
            assert path[-1] == TOKEN_IDS[np.argsort(-logits(text, path[:-1]))[choice[-1]]]


def test_a_dynamic_tree_holds_the_likeliest_paths_best_first(tmp_path):
    drafter, logits = load(tmp_path, jd.DynamicTree(12, depth=3, width=11), logit_scale=0.7)
    for text, paths in proposals(drafter, steps=7):
        scores = {(): 0.0}
        for depth in range(3):
            level = sorted((path for path in scores if len(path) == depth), key=scores.get)
            for path in level[-11:]:
                logprobs = special.log_softmax(logits(text, path))
                scores |= {
                    (*path, t): scores[path] + p for t, p in zip(TOKEN_IDS, logprobs, strict=True)
                }
        assert paths == sorted(scores, key=scores.get, reverse=True)[1:12]


def test_training_unrolls_to_numpys_logits(tmp_path):
    (drafter, logits), text = load(tmp_path), [3, 9, 4, 1, 0, 7, 7, 2, 5]
    hidden = np.pad(eagles.hidden_states(WEIGHTS, text, PAPERS_TAPS), ((2, 0), (0, 0)))
    labels = np.arange(7, dtype=np.int32).reshape(1, 7, 1)
    passages = Passages(np.array([[-1, -1, *text]]), hidden[None], labels, np.ones((1, 7, 1)))
    roots = jnp.array([[3, 0, 4, 1]])
    run = jax.jit(lambda layer, passages: list(unrolled(layer, passages, roots, [4, 3, 2])))
    for depth, (outputs, places) in enumerate(run(drafter.layer, passages)):
        for i, root in enumerate(roots.tolist()[0][: 4 - depth]):
            expected = logits(text[: 3 + root], text[3 + root :][:depth])
            np.testing.assert_allclose(drafter.layer.logits(outputs)[0, i], expected, atol=1e-4)
            assert places[0, i] == root + depth


@pytest.mark.parametrize("config", [toys.TINY_LLAMA, toys.TINY_T5], ids=["llama", "t5"])
def test_it_draws_the_tokens_of_generate_whole_and_streamed(tmp_path, config):
    model = jd.models.random_model(KEY, config | {"vocab_size": 5})
    eagles.write(tmp_path, *eagles.checkpoint(32, 96, 5, [0, 1, 2, 4]))
    drafter = jd.models.load_eagle(tmp_path, model)
    given = [[1, 2, 3], [4], [2, 2], [0]], jd.SamplingParams(temperature=[0, 0, 1, 2])
    options = {"max_new_tokens": 24, "eos": [[-1], [-1], [-1], [3]], "budget": [24, 9, 20, 24]}
    options["processors"] = [jd.Penalties(frequency=0.2)]
    plain = jd.generate(KEY, model, *given, **options)
    if model.has_encoder:
        infos = list(jd.stream(KEY, model, *given, drafter=drafter, steps=2, **options))
        for row, expected in zip(np.hstack([i.tokens for i in infos]), plain.tokens, strict=True):
            assert row[row >= 0].tolist() == [token for token in expected.tolist() if token >= 0]
        assert infos[-1].target_calls.sum() < plain.target_calls.sum()
        return
    output = jd.speculative_generate(KEY, model, drafter, *given, **options)
    np.testing.assert_array_equal(output.tokens, plain.tokens)
    np.testing.assert_array_equal(output.finish_reason, plain.finish_reason)
    np.testing.assert_allclose(output.logprobs, plain.logprobs, atol=1e-4)
    assert output.accepted[:, 1].any()


class Pausing:
    """Two plain steps while two requests run."""

    max_length = 2

    def __call__(self, num_requests, acceptance_rate):
        return jnp.where(num_requests == 2, 0, 2)


jax.tree_util.register_static(Pausing)


def test_plain_steps_and_resumed_slots_keep_its_cache_right(tmp_path):
    drafter, logits = load(tmp_path, jd.Tree.from_choices([[0], [1], [2], [0, 0]]))
    after = decoders.next_logits(decoders.full_pass(WEIGHTS))
    sizes = {"num_slots": 2, "max_prompt_length": 20, "max_new_tokens": 9}
    slots = jd.slots_init(MODEL, GREEDY, drafter=drafter, drafts=Pausing(), **sizes)
    slots, _ = jd.slots_admit(KEY, MODEL, slots, 0, [1], budget=4, drafter=drafter)
    text = []
    for turn, resume in [([3, 9, 4], False), ([6, 2], True)]:
        slots, info = jd.slots_admit(KEY, MODEL, slots, 1, turn, drafter=drafter, resume=resume)
        expected, new = decoders.greedy(after, text + turn, 9), info.tokens.tolist()
        while not slots.finished[1]:
            drafts = jd.slots_propose(slots, drafter=drafter).tokens[1, 1:4].tolist()
            if slots.finished[0] and len(new) < 8:
                best = np.argsort(-logits(text + turn + new))[:3]
                assert drafts == [TOKEN_IDS[i] for i in best]
            else:
                assert drafts == [-1] * 3
            slots, info = jd.slots_step(MODEL, slots, drafter=drafter)
            new += [token for token in info.tokens[1].tolist() if token >= 0]
        assert new == expected
        text += turn + new


def test_under_shard_map(tmp_path):
    drafter, _ = load(tmp_path, jd.DynamicTree(4))

    def run(keys, prompts):
        return jd.speculative_generate(keys, MODEL, drafter, prompts, max_new_tokens=8).tokens

    given = jax.random.split(jax.random.key(0), 4), jnp.array([[0], [1], [2], [-1]])
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("batch",))
    sharded = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P("batch"), out_specs=P("batch")))
    expected = jd.generate(given[0], MODEL, given[1], max_new_tokens=8).tokens
    np.testing.assert_array_equal(sharded(*given), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 8}, "does not fit this model, which has width 16"),
        ({"vocab_size": 12}, "does not fit this model"),
        ({"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ({"intermediate_size": 21}, r"gate_proj.weight .* has shape \(20, 16\)"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1]}}, "layers' numbers"),
        ({"eagle_config": [1]}, "malformed config"),
        ({"tensors": {"d2t": np.full(9, 3)}}, "d2t"),
        ({"tensors": {"fc.bias": np.ones(16, "f4")}}, "fc.bias, which"),
        ({"tensors": {"norm.weight": np.ones(16, "i4")}}, "stored as int32"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ({"fc_norm": True}, r"lacks the tensor fc_norm\.0"),
        ({"tree": 1}, "tree must be"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, **changes)


def test_a_model_that_does_not_fit_is_named(tmp_path):
    drafter, _ = load(tmp_path)
    deep = dataclasses.replace(drafter, layer=dataclasses.replace(drafter.layer, taps=(0, 1, 4)))
    unmarked = jd.from_decoder(decoders.unrolled, WEIGHTS, head=decoders.head)
    for model, each, message in [
        (unmarked, drafter, "width 48 in all.*attention.tap"),
        (MODEL, deep, "layer 4, and the model marks only 3"),
        (toys.trigram(toys.random_table(3)), drafter, "jd.TreeModel"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jd.speculative_generate(KEY, model, each, [[1]], max_new_tokens=3)
    with pytest.raises(TypeError, match="as embedding="):
        jd.models.load_eagle(tmp_path, MODEL)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        jd.models.load_eagle(tmp_path / "model.safetensors", MODEL, embedding=WEIGHTS["tokens"])
