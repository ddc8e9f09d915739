import contextlib
import json
import os
import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import jaxdecode as jd
from tests import folders, references, toys

CASES = (
    references.load("tiny") | references.load("seq2seq") | {"t5": references.load("headless_t5")}
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma3", "t5", "bart", "whisper"])
def test_the_tensors_come_back_as_transformers_names_them(tmp_path, name):
    config = CASES[name].get("config") or CASES[name]["configs"][0]
    tensors = references.make_tensors(CASES[name]["shapes"])
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    model = jd.models.load_model(references.write_model(tmp_path, config, tensors), mesh=mesh)
    jd.models.save_model(model, saved := tmp_path / "new" / "folder")
    jax.tree.map(np.testing.assert_array_equal, load_file(saved / "model.safetensors"), tensors)
    assert json.loads((saved / "config.json").read_text()).items() >= config.items()


def test_a_trained_model_is_saved_with_its_tokenizer_over_an_older_one(tmp_path, monkeypatch):
    monkeypatch.chdir(folders.write(tmp_path))
    original = jd.models.load_model(".", dtype=jnp.bfloat16)
    monkeypatch.chdir(tmp_path.parent)
    saved = tmp_path / "saved"
    jd.models.save_model(original, saved)
    trained = jax.jit(lambda model: jax.tree.map(lambda weight: 2 * weight, model))(original)
    monkeypatch.setattr("jaxdecode.models.saving._FILE_BYTES", 20_000)
    jd.models.save_model(trained, saved)
    assert "model.safetensors" not in contents(saved) and len(list(saved.glob("model-*"))) > 1
    assert contents(saved)["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()
    assert json.loads(contents(saved)["config.json"])["dtype"] == "bfloat16"
    loaded = jd.models.load_model(saved, dtype=jnp.bfloat16)
    jax.tree.map(np.testing.assert_array_equal, loaded, trained)
    jd.models.save_model(loaded, saved)  # Into the folder that it came from.
    assert jd.models.load_tokenizer(saved).encode("w0") == [6]


def test_a_failure_leaves_the_old_model_whole(tmp_path, monkeypatch):
    before, model = (
        contents(folders.write(tmp_path)),
        jd.models.random_model(jax.random.key(0), toys.TINY_LLAMA),
    )

    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("safetensors.numpy.save_file", fail)
    with pytest.raises(OSError, match="No space"):
        jd.models.save_model(model, tmp_path, like=tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        jd.models.save_model(model, tmp_path, like=tmp_path / "absent")
    with pytest.raises(NotADirectoryError, match="is a file"):
        jd.models.save_model(model, tmp_path / "config.json")
    with pytest.raises(TypeError, match="must come from load_model"):
        jd.models.save_model(toys.trigram(toys.random_table(3)), tmp_path)
    assert contents(tmp_path) == before


@pytest.fixture
def pair(tmp_path):
    """The folders of a base model, and of a chat model of the same shapes."""
    base, chat = tmp_path / "base", tmp_path / "chat"
    base.mkdir()
    folders.write(base, chat_template=None)
    shutil.copytree(base, chat)
    (chat / "chat_template.jinja").write_text("w5")
    (chat / "generation_config.json").write_text('{"eos_token_id": 9}')
    return base, chat


def doubled(model):
    return jax.tree.map(lambda weight: 2 * weight, model)


def test_models_that_share_a_compiled_update_keep_their_own_files(pair, tmp_path):
    update = jax.jit(doubled)
    base, chat = (update(jd.models.load_model(folder)) for folder in pair)
    jd.models.save_model(chat, saved := tmp_path / "saved")
    tokenizer = jd.models.load_tokenizer(saved)
    assert (tokenizer.chat_template, tokenizer.eos, chat.eos, base.eos) == ("w5", (9,), (9,), (1,))
    # A policy that was saved and loaded still has the structure of its reference.
    reference, policy = jd.models.load_model(pair[1]), jd.models.load_model(saved)
    change = jax.tree.map(jnp.subtract, policy, reference)
    jax.tree.map(np.testing.assert_array_equal, change, reference)
    with pytest.raises(ValueError, match=r"nnx\.state"):
        jax.tree.map(jnp.subtract, base, chat)
    nnx.update(base, jax.tree.map(jnp.subtract, nnx.state(base), nnx.state(chat)))
    assert not base.output_matrix.any()


def test_no_file_of_the_old_model_stays_and_all_others_do(pair):
    base, chat = pair
    (chat / "notes.txt").write_text("mine")
    jd.models.save_model(jd.models.load_model(base), chat)
    assert contents(chat).keys() == contents(base).keys() | {"notes.txt"}
    assert jd.models.load_tokenizer(chat).chat_template is None


def test_what_was_loaded_is_saved_whatever_became_of_its_folder(pair, tmp_path):
    base, chat = pair
    (chat / "added_tokens.json").write_text('{"<tool>": 40}')
    before, model = contents(chat), jd.models.load_model(chat)
    shutil.rmtree(chat)
    for reused in (False, True):
        if reused:
            shutil.copytree(base, chat)
        jd.models.save_model(model, saved := tmp_path / str(reused))
        changed = {name for name, data in before.items() if contents(saved)[name] != data}
        assert changed <= {"config.json", "model.safetensors"}


def test_what_could_not_be_written_back_is_never_replaced(tmp_path):
    config, shapes = CASES["gemma3"]["configs"][0], CASES["gemma3"]["shapes"]
    tensors = references.make_tensors(shapes) | {"vision_tower.weight": np.ones(3, "f4")}
    whole = {"model_type": "gemma3", "text_config": config, "vision_config": {}}
    model = jd.models.load_model(references.write_model(tmp_path, whole, tensors))

    def assert_refused(folder, why):
        before = contents(folder)
        with pytest.raises(FileExistsError, match=why):
            jd.models.save_model(model, folder)
        assert contents(folder) == before

    assert_refused(tmp_path, "also reads images")
    assert_refused(references.write_model(tmp_path, config, tensors), "vision_tower")
    for name in ("config.json", "model.safetensors", "chat_template.jinja", "adapter_config.json"):
        (folder := tmp_path / f"with {name}").mkdir()
        (folder / name).write_text('{"learning_rate": 0.1}')
        assert_refused(folder, name)


@pytest.mark.parametrize("is_killed", [False, True], ids=["Ctrl-C", "killed"])
def test_a_save_that_stops_at_any_point_leaves_one_model_whole(
    pair, tmp_path, monkeypatch, is_killed
):
    monkeypatch.setattr("jaxdecode.models.saving._FILE_BYTES", 30_000)
    old, new = jd.models.load_model(pair[1]), doubled(jd.models.load_model(pair[0]))
    outcomes = []

    def stopping(method):
        def call(*args, **keywords):
            nonlocal left
            left -= 1
            if left == -1 or (is_killed and left < 0):  # After a kill, no clean-up runs either.
                raise KeyboardInterrupt
            return method(*args, **keywords)

        return call

    for allowed in range(99):
        jd.models.save_model(old, folder := tmp_path / "saved")  # Also over what a kill has left.
        assert len(list(folder.glob("model-*"))) > 1
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            left = allowed
            for name in ("replace", "unlink"):
                patch.setattr(pathlib.Path, name, stopping(getattr(pathlib.Path, name)))
            jd.models.save_model(new, folder)
        found = jd.models.load_model(folder)
        outcomes.append(found.eos == new.eos)
        jax.tree.map(np.testing.assert_array_equal, found, new if outcomes[-1] else old)
        # Another program reads the folder as it is, and must find one model or none.
        visible = shutil.copytree(
            folder, tmp_path / str(allowed), ignore=shutil.ignore_patterns(".*")
        )
        if not is_killed or (visible / "config.json").exists():
            found = jd.models.load_model(visible)
            jax.tree.map(np.testing.assert_array_equal, found, new if found.eos == new.eos else old)
        if left >= 0:
            break
    assert outcomes[0] is False and all(outcomes[1:]) and len(outcomes) > 8


def test_every_file_has_the_umasks_mode(pair, tmp_path):
    before = os.umask(0o027)
    try:
        jd.models.save_model(jd.models.load_model(pair[1]), saved := tmp_path / "saved")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in saved.iterdir()} == {0o640}


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_a_weights_layout_is_the_same_on_every_mesh(name):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    one, sharded = (
        jd.models.random_model(jax.random.key(0), CASES[name]["configs"][0], mesh=each)
        for each in (None, mesh)
    )
    jax.tree.map(np.testing.assert_array_equal, one, sharded)


def test_a_folder_of_the_first_release_opens_whole(tmp_path):
    folder = references.FOLDER / "saved_model"
    model, tokenizer = jd.models.load_model(folder), jd.models.load_tokenizer(folder)
    assert tokenizer.encode_chat("w0") == [0, 3, 6, 4] and model.eos == tokenizer.eos == (7,)
    jd.models.save_model(model, tmp_path)
    assert contents(tmp_path).keys() == contents(folder).keys()
    found, expected = (load_file(each / "model.safetensors") for each in (tmp_path, folder))
    jax.tree.map(np.testing.assert_array_equal, found, expected)
