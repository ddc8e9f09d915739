import dataclasses

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

import jaxdecode as jd
from jaxdecode.training.dflash import in_blocks
from jaxdecode.training.passages import Passages
from tests import blocks, decoders, eagles, folders, references
from tests.decoders import GREEDY, KEY, PROMPTS
from tests.marks import slow

WEIGHTS = decoders.weights()
MODEL = jd.from_decoder(eagles.tapped, WEIGHTS, head=decoders.head)
MATRICES = {"embedding": WEIGHTS["tokens"], "output_matrix": WEIGHTS["head"].T}
AFTER = decoders.next_logits(decoders.full_pass(WEIGHTS))


def load(folder, name, tree=None, settings=(), tensors=()):
    stored = {k: v for k, v in (blocks.tensors(name) | dict(tensors)).items() if v is not None}
    references.write_model(folder, blocks.CONFIGS[name] | dict(settings), stored)
    return jd.models.load_dflash(folder, MODEL, tree=tree, **MATRICES)


def numpy_logits(name, text, drafts):
    hidden, matrices = eagles.hidden_states(WEIGHTS, text[:-1], blocks.TAPS), MATRICES.values()
    return blocks.logits(
        name, blocks.tensors(name), *map(np.asarray, matrices), hidden, text[-1], drafts
    )


@pytest.mark.parametrize("name", blocks.CONFIGS)
def test_a_chain_has_numpys_logits_in_each_layout(tmp_path, name):
    drafter, text = load(tmp_path, name), [3, 9, 4, 3, 9, 5, 1, 2]
    depth, hidden = drafter.spec.drafts, eagles.hidden_states(WEIGHTS, text[:-1], drafter.spec.taps)

    @jax.jit
    def propose(drafter):
        state = drafter.init(np.int32([[*text[:5], -1]]), 9, hidden[None, :6])
        state = drafter.observe(state, np.int32([[*text[5:7], -1]]), hidden[None, [5, 6, 0]])
        tokens, one = np.int32([text[-1:]]), np.int32([1])
        given = jax.random.split(jax.random.key(0), 1), tokens, one, one, jd.SamplingParams()
        return drafter.propose(state, jd.DraftRequest(*given, depth + 1, decoders.VOCAB, None))[0]

    draft = jax.device_get(propose(drafter))
    assert depth == blocks.BLOCK - ("DSpark" not in name and "DeepSpec" not in name)
    assert draft.tokens[0, depth] == -1
    for place in range(depth):
        expected = numpy_logits(name, text, draft.tokens[0, :place].tolist())
        np.testing.assert_allclose(draft.logits[0, place], expected, atol=2e-4)


@pytest.mark.parametrize("name", [slow("z-lab"), "speculators' DSpark"])
def test_a_tree_holds_the_best_paths_and_the_output_is_plain_greedy(tmp_path, name):
    drafter = load(tmp_path, name, jd.DynamicTree(8, depth=3, width=8))
    state, _ = jd.speculative_init(KEY, MODEL, drafter, PROMPTS, GREEDY, max_new_tokens=30)
    for _ in range(6):
        proposal = jax.device_get(jd.speculative_propose(drafter, state))
        text = PROMPTS[0] + [token for token in state.output.tokens[0].tolist() if token >= 0]
        paths, scores = [()], {(): 0.0}
        for token, parent in zip(proposal.tokens[0, 1:], proposal.parents[0, 1:], strict=True):
            paths.append((*paths[parent], token))
        for path in paths:  # A best path's parent is a best path too.
            if len(path) < 3:
                logprobs = special.log_softmax(numpy_logits(name, text, list(path)))
                scores |= {(*path, i): scores[path] + each for i, each in enumerate(logprobs)}
        assert paths == sorted(scores, key=scores.get, reverse=True)[:8]
        state, _ = jd.speculative_step(MODEL, drafter, state)
    assert state.output.accepted.sum() > 0
    for prompt, tokens, length in zip(
        PROMPTS, state.output.tokens, state.output.lengths, strict=True
    ):
        assert tokens[:length].tolist() == decoders.greedy(AFTER, prompt, int(length))


@pytest.mark.parametrize(
    ("name", "tree"), [("DeepSpec", None), slow("speculators' DFlash", None), slow("DeepSpec", 8)]
)
def test_sampled_sequences_have_the_targets_distribution(tmp_path, name, tree):
    params, drafter = jd.SamplingParams(temperature=1.5, top_k=3), load(tmp_path, name, tree)
    output = jd.speculative_generate(
        KEY, MODEL, drafter, PROMPTS[:1], params, max_new_tokens=4, num_samples=8000
    )
    assert 500 < output.accepted.sum() < output.drafted.sum()
    decoders.assert_top_3_sequences(output.tokens[0], AFTER, PROMPTS[0], temperature=1.5)


@pytest.mark.slow
@pytest.mark.parametrize("tree", [None, 8, jd.Tree.from_choices([[0], [1], [0, 0]])])
def test_under_auto_in_llm(tmp_path, tree, pretend_costs):
    pretend_costs(0.0)
    llm = jd.LLM(MODEL, drafter=load(tmp_path, "DeepSpec, gated", tree))
    answers = llm.generate(KEY, PROMPTS, GREEDY, max_new_tokens=20, drafts="auto")
    assert [x.tokens for x in answers] == [decoders.greedy(AFTER, p, 20) for p in PROMPTS]


def test_training_gives_each_block_numpys_logits(tmp_path):
    name = "DeepSpec, with our shortcut"
    network, text = load(tmp_path, name).network, [3, 9, 4, 3, 9, 5, 1, 2]

    def for_each_head(dense):  # Training has as many heads of keys as of queries.
        weight = dense.weight.reshape(4, blocks.SIZE, -1).repeat(2, 0)
        return dataclasses.replace(dense, weight=weight.reshape(-1, decoders.WIDTH))

    layers = [
        dataclasses.replace(x, key_and_value=for_each_head(x.key_and_value)) for x in network.layers
    ]
    network = dataclasses.replace(network, layers=tuple(layers))
    hidden = np.pad(eagles.hidden_states(WEIGHTS, text, blocks.TAPS), ((2, 0), (0, 0)))[None]
    passages = Passages(np.int32([[-1, -1, *text]]), hidden, np.zeros((1, 5, 1), "i4"), None)
    outputs, before = jax.jit(in_blocks)(network, passages, np.int32([[1, 0]]))
    found = network.logits(outputs[0]) + network.markov(None, before[0], outputs[0])[1]
    for block, anchor in enumerate([4, 3]):
        expected = numpy_logits(name, text[: anchor + 1], text[anchor + 1 : anchor + 3])
        np.testing.assert_allclose(found[block, 2], expected, atol=2e-4)


def test_a_file_of_the_first_format_opens_whole(tmp_path):
    path = references.FOLDER / "dflash_version_1.safetensors"
    model, tensors = jd.models.load_model(folders.write(tmp_path)), load_file(path)
    network = jd.models.load_dflash(path, model).network
    assert network.token_ids.tolist() == np.flatnonzero(tensors["t2d"]).tolist()
    assert (network.depth, network.taps, network.guesses_next) == (3, None, True)
    weights = jax.tree.leaves(dataclasses.replace(network, embedding=None, token_ids=None))
    stored = [each for name, each in tensors.items() if name.endswith(".weight")]
    np.testing.assert_array_equal(
        *(np.sort(np.hstack([*map(np.ravel, w)])) for w in (weights, stored))
    )


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"dflash_config": {"mask_token_id": 1, "new_trick": True}}, {}, "new_trick"),
        ({"dflash_config": {"target_layer_ids": [0, 1]}}, {}, "mask_token_id"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": "0"}}, {}, "target_layer_ids"),
        ({"add_swa_attention_sink_bias": True}, {}, "add_swa_attention_sink_bias"),
        ({"speculators_model_type": "eagle3"}, {}, "eagle3"),
        ({"layer_types": ["sliding_attention"] * 2}, {}, "window"),
        ({"block_size": 1}, {}, "block_size"),
        ({"vocab_size": 12}, {}, "does not fit this model"),
        ({"markov_rank": 2}, {}, "lacks the tensor markov_head"),
        ({}, {"layers.0.post_feedforward_layernorm.weight": np.ones(1, "f4")}, "does not use"),
        ({}, {"fc.weight": None}, "holds no DFlash"),
    ],
)
def test_what_would_change_the_drafts_is_named(tmp_path, settings, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "z-lab", settings=settings, tensors=tensors)
