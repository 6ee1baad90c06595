"""What holds for all pages. The examples of a page are run beside the code that they show."""

import inspect
import re
import runpy
import shlex

import pytest
from support import ROOT

import tuner
from tuner.cli.main import main

REFERENCE = runpy.run_path(str(ROOT / "scripts" / "write_reference.py"))
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "benchmarks" / "README.md",
    *sorted((ROOT / "docs").rglob("*.md")),
]


def text(path):
    return path.read_text(encoding="utf-8")


def test_the_references_are_current():
    written = {path.name: text(path) for path in REFERENCE["FOLDER"].iterdir()}
    assert written == REFERENCE["pages"](), "Run scripts/write_reference.py"


@pytest.mark.parametrize("name", tuner.__all__)
def test_a_public_name_explains_each_argument_or_field(name):
    assert name in " ".join(REFERENCE["SECTIONS"].values()).split()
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
def test_the_examples_of_the_docstrings_run(tmp_path, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", REFERENCE["pages"]()["python.md"], re.S)), {})
    assert {path.name for path in tmp_path.glob("add.*")} == {"add.h", "add.html", "add.csv"}


def test_each_command_has_an_example_and_explains_each_option():
    for name, command in main.commands.items():
        assert f"cltune {name}" in command.help
        for option in command.params:
            assert not option.opts[0].startswith("-") or option.help, (name, option.opts)


def test_a_parameter_of_a_built_in_cannot_go_without_its_meaning():
    with pytest.raises(ValueError, match="tile"):
        REFERENCE["explained"]([], "vec: The elements.", {"vec": "1, 2", "tile": "4"})


def test_every_command_shown_in_a_page_parses():
    pattern = rf"^ *(?:\$ )?(?:cltune|scripts/run) ((?:{'|'.join(main.commands)})\b[^#\n]*)"
    lines = [line for page in PAGES for line in re.findall(pattern, text(page), re.M)]
    shown = [shlex.split(line) for line in lines if "[OPTIONS]" not in line]
    assert {words[0] for words in shown} == main.commands.keys()
    for name, *arguments in shown:
        main.commands[name].make_context(name, arguments)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", text(page), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", text(page), flags=re.M | re.S)
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_each_page_that_the_source_mentions_exists():
    files = [ROOT / "pyproject.toml"]
    for folder in ("tuner", "templates", "search_spaces", "scripts", "examples", "benchmarks"):
        files += (x for x in (ROOT / folder).rglob("*") if x.is_file() and x.suffix != ".pyc")
    mentions = {
        (name.decode(), file.name)
        for file in files
        for name in re.findall(rb"docs/[\w/-]+\.md", file.read_bytes())
    }
    assert len(mentions) > 3
    assert [mention for mention in mentions if not (ROOT / mention[0]).exists()] == []
