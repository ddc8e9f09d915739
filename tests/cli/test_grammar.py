import json

import jsonschema
import pytest

from jaxdecode.cli import main
from tests import references
from tests.marks import slow

pytestmark = pytest.mark.hub

SCHEMA = {
    "type": "object",
    "properties": {
        "café": {"type": "string", "maxLength": 8},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "tags": {"type": "array", "items": {"enum": ["hot", "cold"]}, "maxItems": 2},
    },
    "required": ["café", "stars", "tags"],
    "additionalProperties": False,
}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("jaxdecode.cli.runtime.keep_compiled_code", lambda: None)

    def run(schema, *arguments):
        (tmp_path / "schéma").write_text(schema, "utf-8-sig", newline="\r\n")
        flags = ["--model", references.GPT2, "--max-new-tokens=64", "--json"]
        status = main(["generate", *arguments, *flags, "--json-schema", str(tmp_path / "schéma")])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("count", "flags"),
    [
        (4, ["--temperature=1"]),
        slow(20, ["--temperature=1"]),
        slow(2, ["--num-beams=3"]),
        (2, ["--prompt-lookup", "--drafts=3"]),
    ],
)
def test_every_answer_fits_the_schema(run, count, flags):
    """Each prompt of a batch draws with a key of its own."""
    prompts = ['{"café": "Luna", "stars": 9, "tags": ["hot", "wet"]} '] * count
    status, out, _ = run(json.dumps(SCHEMA, indent=1, ensure_ascii=False), *prompts, *flags)
    records = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and len(records) == count
    for record in records:
        jsonschema.validate(json.loads(record["text"]), SCHEMA)
        assert "--prompt-lookup" not in flags or record["target_calls"] < len(record["tokens"]) - 1
    assert len({record["text"] for record in records}) > count // 4


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "must hold"),
        ('{"type": "x"}', "enforced"),
        ('{"maximum": Infinity}', "finite"),
    ],
)
def test_a_bad_schema_is_named(run, schema, cause):
    status, out, err = run(schema, "Hi")
    assert (status, out, err.count("\n")) == (2, "", 1) and "schéma" in err and cause in err
