import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxdecode as jd
from tests import folders, references, toys

CASES = (
    references.load("tiny") | references.load("seq2seq") | {"t5": references.load("headless_t5")}
)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma3", "t5", "bart", "whisper"])
def test_the_tensors_come_back_as_transformers_names_them(tmp_path, name):
    """From a sharded model, whose fused matrices are laid out differently."""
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

    monkeypatch.setattr("shutil.copyfile", fail)
    with pytest.raises(OSError, match="No space"):
        jd.models.save_model(model, tmp_path, like=tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        jd.models.save_model(model, tmp_path, like=tmp_path / "absent")
    with pytest.raises(NotADirectoryError, match="is a file"):
        jd.models.save_model(model, tmp_path / "config.json")
    with pytest.raises(TypeError, match="must come from load_model"):
        jd.models.save_model(toys.trigram(toys.random_table(3)), tmp_path)
    assert contents(tmp_path) == before
