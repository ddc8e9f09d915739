import json
import re
import shutil

import jax
import numpy as np
import pytest

import jaxdecode as jd
from jaxdecode.cli import main
from jaxdecode.contract.runner import Prefill
from jaxdecode.training import prompts
from tests import folders, references


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)
    monkeypatch.chdir(folders.write(tmp_path))
    return lambda *arguments: (main([*arguments, "--model", "."]), *capsys.readouterr())


def test_trained_heads_give_the_same_text_in_fewer_passes(run, tmp_path):
    status, out, err = run("train-medusa", "--out", "heads", "--tokens", "3000", "--epochs", "10")
    assert status == 0 and "head 3: top-1" in out and "Training: 100%" in err
    (tmp_path / "tree.json").write_text("[[0], [1], [2], [0, 0]]")
    flags = ["Explain w1", "--max-new-tokens", "30", "--top-k=1", "--json"]
    plain, medusa = (
        json.loads(run("generate", *flags, *more)[1])
        for more in ([], ["--medusa=heads", "--medusa-tree=tree.json"])
    )
    assert plain["tokens"] == medusa["tokens"] and medusa["target_calls"] < plain["target_calls"]


@pytest.mark.slow  # The speculation notebook runs this command too.
def test_a_trained_eagle_gives_the_same_text_in_fewer_passes(run, tmp_path):
    status, out, err = run("train-eagle", "--out=eagle", "--tokens=2000", "--epochs=8")
    assert status == 0 and "depth 4: top-1" in out and "Training: 100%" in err
    assert not list(tmp_path.glob("jaxdecode-training-*"))
    flags = ["generate", "Explain w1", "--max-new-tokens", "30", "--json"]
    plain, (_, out, err) = json.loads(run(*flags)[1]), run(*flags, "--eagle=eagle")
    assert json.loads(out)["tokens"] == plain["tokens"]
    per_pass = plain["target_calls"] / json.loads(out)["target_calls"]
    assert per_pass > 1.1 and f"{per_pass:.2f} tokens/pass" in err
    assert "would replace" in run("train-medusa", "--out=eagle")[2]


@pytest.mark.slow
def test_a_trained_block_drafter_gives_the_same_text_in_fewer_passes(run):
    flags = ["--out=block", "--tokens=4000", "--epochs=20", "--block-size=3"]
    status, out, err = run("train-dflash", *flags)
    assert status == 0 and "depth 3: top-1" in out and "Saved a block drafter" in out, err
    flags = ["generate", "Explain w1", "--max-new-tokens", "30", "--json"]
    plain, found = (json.loads(run(*flags, *x)[1]) for x in ([], ["--dflash=block", "--drafts=5"]))
    assert found["tokens"] == plain["tokens"] and found["target_calls"] < plain["target_calls"]


ASKED = [{"role": "user", "content": "w1 é"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "w2 w3"}]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([{"messages": ANSWERED, "id": 1}, "", ANSWERED], "texts [[0, 3, 7, 5, 4, 8, 9], [0, 3, 7"),
        ([ASKED], "prompts [[0, 3, 7, 5, 4]]"),
        ([ASKED, ANSWERED], "Line 2 of chats ends in the assistant's message"),
        ([ASKED, '{"messages": ['], "Line 2 of chats is not valid JSON"),
        ([{"conversations": [{"from": "human"}]}], 'must be {"messages"'),
        ([[{"role": "Assistant", "content": "w1"}]], "one of the roles"),
        ([""], "holds no conversations"),
    ],
)
def test_conversations(run, tmp_path, monkeypatch, lines, expected):
    def train(key, model, **given):
        [name] = given.keys() & {"texts", "prompts"}
        raise ValueError(f"{name} {[list(map(int, each)) for each in given[name]]}")

    monkeypatch.setattr("jaxdecode.training.train_dflash", train)
    text = "\r\n".join(
        x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines
    )
    (tmp_path / "chats").write_text(text, "utf-8-sig", newline="")
    assert expected in run("train-dflash", "--out=block", "--conversations=chats")[2]


def test_a_chat_model_writes_its_own_questions(tmp_path):
    folders.write(tmp_path)
    tokenizer, ids = jd.models.load_tokenizer(tmp_path), folders.WORDS.index
    table = np.full((40, 40), -np.inf, "f4")
    for path in ("user w0 w1 w2 w3 </s>", "user w4 </s>", "user w5 w5"):  # Too short, and endless.
        table[[*map(ids, path.split()[:-1])], [*map(ids, path.split()[1:])]] = 0
    model = jd.from_step(
        lambda table, token, _, cache: (table[token], cache), jax.device_put(table)
    )
    assert prompts.own_questions(0, model, tokenizer, tries=16) == ["w0 w1 w2 w3"]


def test_only_as_much_of_a_text_is_read_as_is_trained_on(run, tmp_path, monkeypatch):
    def train(key, model, texts, **_):
        raise ValueError(f"{len(texts[0])} tokens")

    monkeypatch.setattr("jaxdecode.training.train_medusa", train)
    with (tmp_path / "large").open("w") as file:
        file.write("w0 w1 w2 " * 1000)
        file.truncate(2**31)  # The rest takes no room on the disk.
    err = run("train-medusa", "--out=heads", "--text=large", "--tokens=256")[2]
    assert 256 < int(re.search(r"(\d+) tokens", err)[1]) < 1000


@pytest.mark.heavy
def test_each_head_learns_its_own_distance_in_a_text(run, tmp_path):
    (tmp_path / "téxt").write_text("w0 w1 w2\r\n\r\nw3 w4 " * 400, "utf-8-sig")
    status, out, err = run("train-medusa", "--out=heads", "--text=téxt", "--heads=2", "--epochs=60")
    assert status == 0 and min(map(float, re.findall(r"top-1 ([\d.]+)%", out))) > 90, err
    model, tokenizer = jd.models.load_model("."), jd.models.load_tokenizer(".")
    prompt = np.array([tokenizer.encode("w0 w1 w2 w3 w4 w0 w1")], np.int32)
    hidden = model.decoder.prefill(Prefill(prompt, room=1)).hidden
    guesses = jd.models.load_medusa("heads", model).heads(hidden).argmax(2)
    assert tokenizer.decode(guesses[0]) == "w3 w4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train-medusa"], "--out"),
        (["train-medusa", "--out", "."], "is a folder"),
        (["train-medusa", "--out", "absent/heads"], "cannot be written"),
        (["train-medusa", "--out", "heads", "--text", "absent"], "absent"),
        (["train-medusa", "--out", "heads", "--text", "empty"], "no text"),
        (["generate", "w1", "--medusa", "empty"], "cut off"),
        (["train-eagle", "--out", "config.json"], "which train-eagle did not write"),
        (["generate", "w1", "--eagle", "empty"], "cut off"),
        (["generate", "w1", "--dflash", "empty"], "cut off"),
        (["generate", "w1", "--mtp"], "must be a Qwen3.5"),
        (["generate", "w1", "--drafts", "3"], "--drafts needs"),
        (["generate", "w1", "--prompt-lookup", "--drafts", "-1"], "must be auto, or from 0"),
        (["generate", "w1", "--medusa-tree", "empty"], "needs --medusa"),
    ],
)
def test_errors_are_one_line(run, tmp_path, arguments, message):
    (tmp_path / "empty").touch()
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "link"])
def test_no_file_is_replaced_but_its_own_heads(run, tmp_path, name):
    (tmp_path / "link").symlink_to("model.safetensors")
    before = (tmp_path / name).read_bytes()
    status, _, err = run("train-medusa", "--out", name, "--tokens=256")
    assert (status, err.count("\n")) == (2, 1) and "would replace" in err
    assert (tmp_path / name).read_bytes() == before


def test_the_longest_names_are_written_and_rewritten_or_refused_at_once(run, tmp_path):
    status, _, err = run("train-medusa", "--out", "h" * 256)
    assert (status, err.count("\n")) == (2, 1) and "cannot be written" in err
    shutil.copy(references.FOLDER / "medusa_version_1.safetensors", name := "h" * 255)
    assert run("train-medusa", "--out", name, "--tokens=256", "--heads=1")[0] == 0
    assert len(jd.models.load_medusa(name, jd.models.load_model(".")).heads.biases) == 1
    assert not list(tmp_path.glob(".*"))
