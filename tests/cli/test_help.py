"""What helps to type commands and run files: --help, completion and the schema."""

import json
import re
import subprocess

import jsonschema
import pytest
from support import ROOT, troupe


def test_each_command_has_an_example_of_its_own_options_and_is_in_the_manual():
    commands = re.findall(r"^  (\w+) ", troupe("--help").stdout.partition("SUBCOMMANDS:")[2], re.MULTILINE)
    assert len(commands) == 15
    for command in commands:
        options, example = troupe(command, "--help").stdout.split("EXAMPLE:")
        assert example.split()[:2] == ["troupe", command]
        assert all(option in options for option in re.findall(r"--[a-z-]+", example))
        assert f"`troupe {command}" in (ROOT / "docs/commands.md").read_text()
    assert re.fullmatch(r"\d+\.\d+\.\d+\n", troupe("--version").stdout)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ex", "export"), ("export --b", "--best"), ("train a --set sync.max", "sync.max_staleness="), ("train ru", "")],
)
def test_bash_completes(typed, offered):
    ask = f'COMP_WORDS=(troupe {typed}); COMP_CWORD={len(typed.split())}; _troupe; echo "${{COMPREPLY[@]}}"'
    script = troupe("completion", "bash").stdout + ask
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offered


def test_the_schema_takes_the_examples_and_refuses_mistakes():
    schema = json.loads(troupe("schema").stdout)
    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    for path in [*ROOT.glob("examples/*.json"), *ROOT.glob("examples/*/run.json")]:
        kind(schema).validate(json.loads(re.sub(r"^//.*", "", path.read_text())))
    for mistake in ({"step": 1}, {"steps": "many"}, {"ranks": 0}, {"optimizer": "lion"}):
        assert not kind(schema).is_valid({"trainer": mistake})
    assert kind(schema).is_valid({"$schema": "run.schema.json", "trainer": {"steps": 1}})
