"""The pages on spaces, searches and results: their examples run, and their formats are whole."""

import inspect
import json
import re
import shlex
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner
from support import DATA, ROOT, sql

import tuner
from tuner.cli.main import main
from tuner.frontends import toml_file


def text(page):
    return (ROOT / "docs" / page).read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.S)


def unmentioned(names, page):
    """The names that the page has in no piece of code, such as `memory.STRATEGY.upload`."""
    code = " ".join(re.findall(r"`([^`\n]+)`", text(page)))
    return set(names) - set(re.findall(r"\w+", code))


def test_the_example_space_runs_from_python_and_from_toml(tmp_path, capsys):
    names = {}
    exec("\n".join(blocks("spaces.md", "python")), names)
    printed = capsys.readouterr().out
    assert "[10. 10. 10.]" in printed
    assert "block_size_x" in printed
    (tmp_path / "axpy.cl").write_text(names["source"])
    (tmp_path / "axpy.toml").write_text(*blocks("spaces.md", "toml"))
    assert tuner.best(tmp_path / "axpy.toml").config["WG"] in (64, 128, 256)


def test_each_toml_key_is_documented():
    keys = {*toml_file._TOP, *toml_file._BUFFER, *toml_file._BUFFER_DATA}
    assert unmentioned(keys, "spaces.md") == set()


def test_each_argument_of_kernel_tuner_is_translated():
    parameters = inspect.signature(pytest.importorskip("kernel_tuner").tune_kernel).parameters
    table = text("spaces.md").partition("## From Kernel Tuner")[2]
    assert [name for name in parameters if f"`{name}`" not in table] == []


def test_the_sql_runs_and_each_table_is_documented(db):
    tuner.search(DATA / "many.py", device="cpu", trials=1)
    winners, nearest = blocks("results.md", "sql")
    ((device,),) = sql(db, "SELECT id FROM devices")
    asked = {"space": "many", "device": device, "dtype": "float32", "size": "n=9", "bytes": 72.0}
    with closing(sqlite3.connect(f"file:{db}?immutable=1", uri=True)) as connection:
        assert [row[2] for row in connection.execute(nearest, asked)] == ["n=1000"]
    assert len(sql(db, winners.replace("convolution", "many"))) == 1
    tables = sql(db, "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view')")
    assert unmentioned([name for (name,) in tables], "results.md") == set()


def test_the_keys_of_a_results_file_and_of_its_probe_are_documented():
    (file,) = (ROOT / "results").glob("*h100*.jsonl")
    lines = [json.loads(line) for line in file.read_text().splitlines() if line.startswith("{")]
    assert unmentioned({key for line in lines for key in line}, "results.md") == set()
    probe = {line["probe"]: line["value"] for line in lines if "probe" in line}
    assert unmentioned([*probe, *probe["memory"]["copy"]], "memory.md") == set()


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("results.md", "pinned"),
        pytest.param("search.md", "height=125..15625", marks=pytest.mark.soak),
        pytest.param("verification.md", "Checked 1 winner", marks=pytest.mark.soak),
    ],
)
def test_the_examples_run(page, printed, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "sh")).splitlines():
        # No test may depend on a timing, so no winner can be too slow here.
        words = shlex.split(line.replace("--tolerance 0.5", "--tolerance 1000"))
        done = CliRunner().invoke(main, words[1:], catch_exceptions=False)
        assert (done.exit_code, bool(done.stdout)) == (0, True), done.output
        print(done.stdout)
    exec("\n".join(blocks(page, "python")), {})
    assert printed in capsys.readouterr().out
