import re
import sqlite3
from contextlib import closing

import pytest
from support import DATA, ROOT, sql

import tuner
from tuner.cli.main import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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


def test_the_sql_runs(db):
    tuner.search(DATA / "many.py", device="cpu", trials=1)
    winners, uploads, nearest = blocks("database.md", "sql")
    ((device,),) = sql(db, "SELECT id FROM devices")
    asked = {"space": "many", "device": device, "dtype": "float32", "size": "n=9", "bytes": 72.0}
    with closing(sqlite3.connect(f"file:{db}?immutable=1", uri=True)) as connection:
        assert [row[2] for row in connection.execute(nearest, asked)] == ["n=1000"]
    assert len(sql(db, winners.replace("convolution", "many"))) == 1
    assert sql(db, uploads)[0][0] == "copy"


def test_every_command_option_and_public_name_is_documented():
    for name, command in main.commands.items():
        assert f"## `cltune {name}`" in text("commands.md")
        for flag in (flag for option in command.params for flag in option.opts if flag[0] == "-"):
            assert f"{flag}" in text("commands.md")
    for name in tuner.__all__:
        assert f"`tuner.{name}" in text("python.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
