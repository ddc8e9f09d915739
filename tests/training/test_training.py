import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxdecode as jd
from jaxdecode.models.io.drafter_files import Target
from jaxdecode.training import fit, job, passages, texts
from jaxdecode.training.checkpoints import Checkpoints
from tests import decoders, eagles, folders, references, toys
from tests.decoders import GREEDY, KEY

WEIGHTS = decoders.weights()
MODEL = jd.from_decoder(eagles.tapped, WEIGHTS, head=decoders.head, max_length=decoders.LONGEST)
MATRICES = {"output_matrix": WEIGHTS["head"].T, "embedding": WEIGHTS["tokens"]}
QUESTIONS = [[a, b, 3][: 2 + a % 2] for a in range(11) for b in range(11)]


def test_passages_hold_the_models_states_and_predictions():
    runner, full_pass = MODEL.decoder.with_taps(None), decoders.full_pass(WEIGHTS)
    prompts, after = np.array([[3, 9, 4], [5, -1, -1]], np.int32), decoders.next_logits(full_pass)
    written = texts.write(jax.random.key(0), MODEL, prompts, [2], 300, Checkpoints(None), id)
    assert written.size >= 300 and 2 not in written.answers
    cut = texts.cut(MODEL, [np.arange(60) % 11, np.array([1, 2, 3])])
    for given, sizes in [(written, None), (cut, [47, 12, 2])]:
        counts = []
        batch = passages.read(runner, given, decoders.VOCAB, counts.append)
        assert sum(counts) == batch.size > 0
        assert sizes is None or (batch.labels[:3, :, 0] >= 0).sum(1).tolist() == sizes
        for tokens, hidden, labels, weights in zip(
            *jax.device_get(batch.take(np.arange(3))), strict=True
        ):
            text, count = tokens[tokens >= 0].tolist(), (labels[:, 0] >= 0).sum()
            expected = eagles.hidden_states(WEIGHTS, text, (2, 1, 0))
            np.testing.assert_allclose(hidden[tokens >= 0].astype("f4"), expected, 0.01, 0.01)
            if count:
                assert labels[count - 1].tolist() == np.argsort(-after(text))[:8].tolist()
            np.testing.assert_allclose(weights.sum(1), labels[:, 0] >= 0, atol=1e-5)


def test_a_batch_takes_each_answers_own_places_before_any_padding():
    lengths, rng = np.array([2, 9, 5]), np.random.default_rng(0)
    labels = np.where(np.arange(9)[None, :, None] < lengths[:, None, None], 1, -1).astype("i4")
    examples = fit.Examples.whole(passages.Passages(*[jax.device_put(labels)] * 4), places=4)
    drawn = np.array([examples.batch_of(rng, np.int32([2, 0, 1]))[1] for _ in range(50)])
    assert [set(x.ravel()) for x in (drawn[:, 0], drawn[:, 1, :2], drawn[:, 2])] == [
        set(range(length)) for length in (5, 2, 9)
    ]
    assert (np.diff(np.sort(drawn)) > 0).all()


def test_the_loss_is_the_cross_entropy_when_every_token_is_a_rival():
    rng = np.random.default_rng(0)
    features, matrix = rng.normal(size=(3, 4)).astype("f4"), rng.normal(size=(7, 4)).astype("f4")
    labels = fit.Labels(
        jnp.array([[1, 5], [6, 0], [-1, -1]]), jnp.array([[0.7, 0.3], [1, 0], [0, 0]])
    )
    rivals = fit.Rivals.draw(rng, rng.permutation(7).astype("i4"))
    logits = np.float64(features @ matrix.T)
    logprobs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    expected = -(0.7 * logprobs[0, 1] + 0.3 * logprobs[0, 5] + logprobs[1, 6])
    found = fit.cross_entropy(jnp.asarray(features), jnp.asarray(matrix), labels, rivals)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_an_eagle_learns_a_users_model_and_reopens(tmp_path):
    options = {"prompts": QUESTIONS, "tokens": 10_000, "epochs": 8, "unroll": 2, "nodes": 3}
    trained = jd.training.train_eagle(jax.random.key(0), MODEL, **options, **MATRICES)
    trained.save(tmp_path / "eagle")
    loaded = jd.models.load_eagle(tmp_path / "eagle", MODEL, tree=3, embedding=WEIGHTS["tokens"])
    jax.tree.map(np.testing.assert_array_equal, loaded, trained.drafter)
    output = jd.speculative_generate(KEY, MODEL, loaded, QUESTIONS, GREEDY, max_new_tokens=20)
    # Two guesses at random among 11 tokens would be right 18% of the time.
    assert trained.accuracies[0, :2].sum() > 0.45
    assert output.accepted[:, 0].sum().item() > 0.45 * output.drafted[:, 0].sum().item()


def test_a_block_drafter_learns_a_users_model_and_reopens(tmp_path):
    options = {"prompts": QUESTIONS, "tokens": 6000, "epochs": 12, "block_size": 3, "layers": 1}
    trained = jd.training.train_dflash(jax.random.key(0), MODEL, **options, **MATRICES, nodes=4)
    trained.save(tmp_path / "block")
    loaded = jd.models.load_dflash(tmp_path / "block", MODEL, tree=4, embedding=WEIGHTS["tokens"])
    jax.tree.map(np.testing.assert_array_equal, loaded, trained.drafter)
    # Two guesses at random among 11 tokens would be right 18% of the time.
    assert (trained.accuracies[:, :2].sum(1) > 0.4).all()
    with pytest.raises(ValueError, match="its format is jaxdecode-dflash"):
        jd.models.load_eagle(tmp_path / "block", MODEL, **MATRICES)


def test_an_interrupted_run_resumes_and_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    """On a model with its own cache, with a short draft vocabulary, and in three shards."""
    monkeypatch.setattr(job, "_SHARD_BYTES", 12_000)
    model = toys.TreeTrigram(jnp.asarray(toys.random_table(3)))
    options = {"prompts": [[0, 1], [2]], "tokens": 700, "heads": 1, "draft_vocab": 2}
    options |= {"output_matrix": model.table.reshape(9, 3).T, "progress": False}
    unbroken = jd.training.train_medusa(jax.random.key(0), model, **options)
    draws, draw = [], fit.Rivals.draw

    def draw_or_stop(*given):
        draws.append(given)
        if len(draws) == 4:
            raise KeyboardInterrupt
        return draw(*given)

    monkeypatch.setattr(fit, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(fit.Rivals, "draw", draw_or_stop)
    with pytest.raises(KeyboardInterrupt):
        jd.training.train_medusa(jax.random.key(0), model, **options, checkpoints=tmp_path)
    monkeypatch.setattr(texts.LLM, "stream", None)
    resumed = jd.training.train_medusa(jax.random.key(0), model, **options, checkpoints=tmp_path)
    assert len(draws) == 9 + 1  # Three epochs of three steps, and the one that was cut off.
    resumed.save(tmp_path / "heads")
    loaded = jd.models.load_medusa(
        tmp_path / "heads", model, output_matrix=options["output_matrix"]
    )
    for drafter in (resumed.drafter, loaded):
        jax.tree.map(np.testing.assert_array_equal, drafter, unbroken.drafter)
    assert loaded.token_ids.shape == (2,)
    with pytest.raises(TypeError, match="not callable"):  # Another model must write its own text.
        other = toys.TreeTrigram(model.table + 1)
        jd.training.train_medusa(jax.random.key(0), other, **options, checkpoints=tmp_path)


def test_checkpoints_are_not_taken_for_another_models(tmp_path):
    def digest(model):
        return Checkpoints(tmp_path).for_model(model.decoder, Target.of(model)).digest

    model, same, turned = (
        jd.models.random_model(KEY, toys.TINY_LLAMA | more) for more in ({}, {}, {"rope_theta": 99})
    )
    leaves, structure = jax.tree.flatten(model)
    touched = jax.tree.unflatten(structure, [*leaves[:-1], leaves[-1].at[7, 5].add(0.01)])
    assert digest(model) == digest(same) and len({*map(digest, (model, turned, touched))}) == 3


def test_an_eagle_file_of_the_first_format_opens_whole(tmp_path):
    path = references.FOLDER / "eagle_version_1.safetensors"
    model, tensors = jd.models.load_model(folders.write(tmp_path)), load_file(path)
    layer = jd.models.load_eagle(path, model).layer
    assert layer.token_ids.tolist() == np.flatnonzero(tensors["t2d"]).tolist()
    weights = jax.tree.leaves(dataclasses.replace(layer, embedding=None, token_ids=None))
    stored = [each for name, each in tensors.items() if name.endswith(".weight")]
    np.testing.assert_array_equal(
        *(np.sort(np.hstack([*map(np.ravel, w)])) for w in (weights, stored))
    )
    np.testing.assert_array_equal(layer.head.weight, tensors["lm_head.weight"])

    metadata = safe_open(path, "numpy").metadata()
    for changes, message in [
        ({"version": "2"}, "version 2.*Upgrade"),
        ({"vocabulary": "other"}, "another vocabulary.*train-eagle"),
        ({"config": "["}, "malformed config"),
    ]:
        save_file(tensors, tmp_path / "eagle", metadata | changes)
        with pytest.raises(ValueError, match=message):
            jd.models.load_eagle(tmp_path / "eagle", model)
    with pytest.raises(ValueError, match="holds no EAGLE-3 layer"):
        jd.models.load_eagle(references.FOLDER / "medusa_version_1.safetensors", model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Pass prompts="),
        ({"prompts": [[1]], "texts": [[1, 2]]}, "Pass prompts="),
        ({"texts": ["some text"]}, "texts must be a list of token lists"),
        ({"texts": [1, 2, 3]}, "texts must be a list of token lists"),
        ({"texts": [[1]]}, "too short"),
        ({"texts": [[1, 11]]}, "texts holds 11"),
        ({"prompts": [[1] * 47]}, "no room to answer"),
        ({"prompts": [[1]], "epochs": 0}, "epochs must be"),
        ({"prompts": [[1]], "output_matrix": None, "embedding": None}, "as output_matrix="),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jd.training.train_eagle(jax.random.key(0), MODEL, **MATRICES | options)
