import inspect
import re
import runpy
import shlex
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from support import DATA, ROOT, sql

import tuner
from tuner.cli.main import main
from tuner.frontends import toml_file

REFERENCE = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def text(page):
    return (ROOT / "docs" / page).read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text(page), re.S)


def test_the_tutorial_runs(capsys):
    exec("\n".join(blocks("tutorial.md", "python")), {})
    assert "15 new" in capsys.readouterr().out


def test_the_application_examples_run(capsys):
    exec("\n".join(blocks("applications.md", "python")), {})
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(2)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("arguments.md", "[10. 10. 10.]"),
        ("kernel-tuner.md", "block_size_x"),
        pytest.param("rewriting.md", "Rewritten by cltune", marks=pytest.mark.soak),
        pytest.param("lines.md", "(400,)", marks=pytest.mark.soak),
        pytest.param("whole-call.md", "(cpu)", marks=pytest.mark.soak),
    ],
)
def test_the_examples_for_own_kernels_run(capsys, page, printed):
    exec("\n".join(blocks(page, "python")), {})
    assert printed in capsys.readouterr().out


def test_the_toml_example_is_a_space_and_each_key_is_documented(tmp_path):
    (tmp_path / "saxpy.cl").touch()
    (tmp_path / "saxpy.toml").write_text(*blocks("space-files.md", "toml"))
    assert tuner.best(tmp_path / "saxpy.toml").config["ITEMS"] == 1
    keys = {*toml_file._TOP, *toml_file._BUFFER, *toml_file._BUFFER_DATA}
    assert {key for key in keys if not re.search(rf"`\W*{key}\b", text("space-files.md"))} == set()


def test_the_toml_line_is_a_space(tmp_path):
    (tmp_path / "heat.toml").write_text(*blocks("lines.md", "toml"))
    assert tuner.best(tmp_path / "heat.toml", size=1000).size.dims == {"width": 1000}


def test_each_argument_of_kernel_tuner_is_translated():
    parameters = inspect.signature(pytest.importorskip("kernel_tuner").tune_kernel).parameters
    assert [name for name in parameters if f"`{name}`" not in text("kernel-tuner.md")] == []


def test_the_range_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("ranges.md", "python")), {})
    assert "height=125..15625" in capsys.readouterr().out


def test_the_sql_runs(db):
    tuner.search(DATA / "many.py", device="cpu", trials=1)
    winners, uploads, nearest = blocks("database.md", "sql")
    ((device,),) = sql(db, "SELECT id FROM devices")
    asked = {"space": "many", "device": device, "dtype": "float32", "size": "n=9", "bytes": 72.0}
    with closing(sqlite3.connect(f"file:{db}?immutable=1", uri=True)) as connection:
        assert [row[2] for row in connection.execute(nearest, asked)] == ["n=1000"]
    assert len(sql(db, winners.replace("convolution", "many"))) == 1
    assert sql(db, uploads)[0][0] == "copy"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "compare.md",
        "import.md",
        pytest.param("report.md", marks=pytest.mark.soak),
        pytest.param("many-devices.md", marks=pytest.mark.soak),
    ],
)
def test_the_other_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.chdir(tmp_path)
    page = f"../{page}" if page == "README.md" else page
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("cltune ")):
        done = CliRunner().invoke(main, words[1:], catch_exceptions=False)
        assert (done.exit_code, bool(done.stdout)) == (0, True), done.output
    names = {"image": np.ones((40, 50), np.float32), "weights": np.ones((3, 3), np.float32)}
    exec("\n".join(blocks(page, "python")), names)
    assert lines


def test_the_python_reference_is_current():
    assert text("python.md") == REFERENCE["page"](), "Run scripts/write_reference.py"


@pytest.mark.parametrize("name", tuner.__all__)
def test_a_public_name_explains_each_argument_or_field(name):
    thing = getattr(tuner, name)
    sections = REFERENCE["parts"](thing)
    assert sections[""]
    if inspect.isfunction(thing) or "Args" in sections:
        parameters = inspect.signature(thing).parameters
        assert [*REFERENCE["entries"](sections.get("Args", ""))] == [*parameters]
        assert not any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        assert f"tuner.{name}(" in sections["Example"]
    elif not issubclass(thing, tuner.CltuneError):
        source = inspect.getsource(thing)
        for field in REFERENCE["entries"](sections["Attributes"]):
            assert re.search(rf"^    (def )?{field}\b|self\.{field}\b", source, re.M), field


@pytest.mark.soak
def test_the_examples_of_the_reference_run(tmp_path, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks("python.md", "python")), {})
    assert {path.name for path in tmp_path.glob("add.*")} == {"add.h", "add.html", "add.csv"}


def commands_shown():
    texts = [page.read_text() for page in PAGES] + [c.help for c in main.commands.values()]
    pattern = rf"^ *(?:\$ )?(?:cltune|scripts/run) ((?:{'|'.join(main.commands)})\b[^#\n]*)"
    return [shlex.split(line) for each in texts for line in re.findall(pattern, each, re.M)]


def test_every_command_shown_in_a_page_or_a_help_text_parses():
    shown = [words for words in commands_shown() if words[0] in main.commands]
    assert {words[0] for words in shown} == main.commands.keys()
    for name, *arguments in shown:
        main.commands[name].make_context(name, arguments)


def test_every_command_option_and_public_name_is_documented():
    preface, *sections = text("commands.md").split("\n## ")
    for name, command in main.commands.items():
        (section,) = [each for each in sections if each.startswith(f"`cltune {name}`")]
        assert f"cltune {name}" in command.help
        for option in (option for option in command.params if option.opts[0][0] == "-"):
            assert re.search(rf"{option.opts[0]}\b", preface + section), (name, option.opts)
            assert option.help or option.hidden
    for name in tuner.__all__:
        assert f"`tuner.{name}" in text("python.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in (
        t.partition("#") for t in re.findall(r"\]\((?!http)([^)]+)", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
