import json
import os
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import jaxdecode as jd
from jaxdecode.models.io import medusa_files, tensor_files
from tests import folders, references, toys

PUBLISHED = references.FOLDER / "medusa_lm_head.pt"
VERSION_1 = references.FOLDER / "medusa_version_1.safetensors"
HIDDEN = np.linspace(-2, 2, 32, dtype=np.float32)[None]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return jd.models.load_model(folders.write(tmp_path_factory.mktemp("model")))


def published_tensors():
    stored = tensor_files.open_torch(PUBLISHED)
    return {name: tensor.read().astype("f4", order="C") for name, tensor in stored.items()}


def test_published_heads_give_pytorchs_logits_in_every_form(model, tmp_path):
    tensors = published_tensors()
    save_file(tensors, tmp_path / "têtes")
    whole = {f"medusa_head.{name}": tensor for name, tensor in tensors.items()}
    save_file(whole | {"lm_head.weight": HIDDEN}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"medusa_num_heads": 5, "medusa_num_layers": 1}')
    for name in (PUBLISHED, references.FOLDER, tmp_path / "têtes", tmp_path):
        drafter = jd.models.load_medusa(name, model)
        expected = references.load("medusa")["logits"]
        np.testing.assert_allclose(drafter.heads(HIDDEN)[0], expected, atol=1e-4)
        assert (drafter.tree.num_nodes, drafter.tree.depth) == (16, 2)


def test_a_file_of_the_first_format_opens_whole(model):
    drafter, tensors = jd.models.load_medusa(VERSION_1, model), load_file(VERSION_1)
    assert drafter.tree.choices == [[0], [1], [0, 0]]
    assert jd.models.load_medusa(VERSION_1, model, tree=5).tree.choices == [[0], [1], [2], [0, 0]]
    for head, logits in enumerate(drafter.heads(HIDDEN)[0]):
        inner = tensors[f"{head}.0.linear.weight"] @ HIDDEN[0] + tensors[f"{head}.0.linear.bias"]
        mixed = tensors[f"{head}.mix.weight"] @ (HIDDEN[0] + inner / (1 + np.exp(-inner)))
        np.testing.assert_allclose(logits, np.asarray(model.output_matrix) @ mixed, atol=1e-4)


def test_a_saved_file_reopens_and_a_failed_save_leaves_the_old_one(model, tmp_path, monkeypatch):
    old, path = jd.models.load_medusa(VERSION_1, model), tmp_path / "heads"
    medusa_files.save_medusa(path, old.heads, old.tree, np.eye(2), model)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        medusa_files.save_medusa(path, old.heads, jd.Tree.from_choices([]), np.eye(2), model)
    jax.tree.map(np.testing.assert_array_equal, jd.models.load_medusa(path, model), old)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("source", [PUBLISHED, VERSION_1], ids=lambda path: path.suffix)
def test_a_cut_off_file_is_refused(model, tmp_path, source):
    whole = source.read_bytes()
    for size in (0, 5, 100, len(whole) // 2, len(whole) - 1):
        (tmp_path / "heads").write_bytes(whole[:size])
        with pytest.raises(ValueError, match="heads is cut off"):
            jd.models.load_medusa(tmp_path / "heads", model)


def test_a_pickle_runs_no_code_and_reads_nothing_past_its_data(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    def rewritten(ending, data):
        with zipfile.ZipFile(PUBLISHED) as old, zipfile.ZipFile(tmp_path / "h.pt", "w") as new:
            for name in old.namelist():
                new.writestr(name, data if name.endswith(ending) else old.read(name))
        return tmp_path / "h.pt"

    with pytest.raises(ValueError, match="mkdir, which is never run"):
        jd.models.load_medusa(rewritten("data.pkl", pickle.dumps({"x": Trap()})), model)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match="is damaged"):
        jd.models.load_medusa(rewritten("data/0", b"short"), model)


def test_heads_that_do_not_fit_are_named(model, tmp_path):
    def refuses(message, name, target=model, **options):
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            jd.models.load_medusa(name, target, **options)

    def saved(tensors, metadata=None):
        save_file(tensors, tmp_path / "heads", metadata)
        return tmp_path / "heads"

    other = jd.models.random_model(jax.random.key(0), toys.TINY_LLAMA, dtype=jnp.bfloat16)
    refuses(r"do not fit.*0.2.weight has shape \(40, 32\)", PUBLISHED, other)
    refuses("do not fit.*another vocabulary", VERSION_1, other)
    refuses("only 2 heads", PUBLISHED, tree=jd.Tree.from_choices([[0], [0, 0], [0, 0, 0]]))
    refuses("no file", tmp_path / "absent.pt")
    refuses("Found no medusa_lm_head", tmp_path)
    refuses("holds no Medusa heads", saved({"weight": HIDDEN}))
    tensors = published_tensors()
    refuses("0.2.bias, which", saved(tensors | {"0.2.bias": HIDDEN}))
    refuses("lacks the tensor 1.1", saved({n: t for n, t in tensors.items() if n[:3] != "1.1"}))
    metadata = safe_open(VERSION_1, "numpy").metadata()
    refuses("version 2.*Upgrade", saved(load_file(VERSION_1), metadata | {"version": "2"}))
    refuses("damaged", saved(load_file(VERSION_1), metadata | {"tree": json.dumps([[0, 0]])}))


@pytest.mark.parametrize("prefix", ["", "medusa_heads."])
@pytest.mark.parametrize("has_biases", [True, False])
@pytest.mark.parametrize(
    ("block", "projection"),
    [
        ("{}.{}.linear", None),
        ("{}.{}.linear", "{}.2.weight"),
        ("blocks.{}.layers.{}", "lm_heads.{}.weight"),
        ("blocks.{}.layers.{}", "lm_head.weight"),
    ],
)
def test_published_layouts(model, tmp_path, prefix, has_biases, block, projection):
    rng, tensors, expected = np.random.default_rng(0), {}, []

    def tensor(name, *shape):
        return tensors.setdefault(prefix + name, rng.normal(0, 0.2, shape).astype("f4"))

    for head in range(3):
        x = HIDDEN[0]
        for name in (block.format(head, layer) for layer in range(2)):
            inner = tensor(f"{name}.weight", 32, 32) @ x
            inner += tensor(f"{name}.bias", 32) if has_biases else 0
            x = x + inner / (1 + np.exp(-inner))
        shared = references.make_tensors(references.load("tiny")["llama"]["shapes"])[
            "lm_head.weight"
        ]
        expected.append((tensor(projection.format(head), 40, 32) if projection else shared) @ x)
    save_file(tensors, tmp_path / "model.safetensors")
    heads = jd.models.load_medusa(tmp_path, model).heads
    np.testing.assert_allclose(heads(HIDDEN)[0], expected, atol=1e-4)


def test_a_short_vocabulary_keeps_those_tokens_logits_and_ids(model):
    whole = jd.models.load_medusa(PUBLISHED, model).heads(HIDDEN)
    for draft_vocab, ids in [(3, [0, 1, 2]), ([30, 7], [30, 7])]:
        drafter = jd.models.load_medusa(PUBLISHED, model, draft_vocab=draft_vocab, tree=2)
        np.testing.assert_allclose(drafter.heads(HIDDEN), whole[..., np.array(ids)], atol=1e-5)
        assert drafter.token_ids.tolist() == ids
    state, _ = jd.speculative_init(jax.random.key(0), model, drafter, [[1]], max_new_tokens=4)
    assert jd.speculative_propose(drafter, state).tokens[0, 1].item() in ids
    for draft_vocab in (0, [], [1, 1], [40]):
        with pytest.raises(ValueError, match="draft_vocab must be"):
            jd.models.load_medusa(PUBLISHED, model, draft_vocab=draft_vocab)
