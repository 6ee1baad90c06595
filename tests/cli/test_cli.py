import numpy as np
import pytest
from click.testing import CliRunner
from operations import SPACES
from support import DATA, cltune, cltune_json, sql, store

import tuner
from tuner.cli.main import main
from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.store.reader import open_reader


@pytest.mark.soak
def test_search_on_own_arrays_then_best(tmp_path, db):
    photo = np.asfortranarray(np.random.default_rng(0).integers(256, size=(50, 70), dtype=np.uint8))
    np.save(tmp_path / "photo.npy", photo)
    np.save(tmp_path / "sobel.npy", np.outer([1, 2, 1], [1, 0, -1]))
    common = ["--device", "cpu", "--space", "convolution", "--db", tmp_path / "own.db"]
    inputs = [
        "--input",
        f"image={tmp_path / 'photo.npy'}",
        "--input",
        f"weights={tmp_path / 'sobel.npy'}",
    ]
    limits = [
        "--set",
        "vec=2,4",
        "--set",
        "interior=true",
        "--set",
        "tile_y=1",
        "--memory",
        "pinned",
    ]
    report = cltune_json("search", *common, *inputs, *limits, "--trials", 3, "--dtype", "float64")
    assert report["size"] == {"height": 50, "width": 70, "filter": 3}
    assert sum(report["trials"].values()) == 3
    assert report["best"]["config"]["vec"] in (2, 4)
    assert report["best"]["config"]["memory_out"] == "pinned"
    assert report["baseline"]["time_ms"] > report["baseline"]["kernel_ms"] > 0

    found = cltune_json("best", *common, "--size", "50x70x3")
    assert (found["match"], found["dtype"]) == ("exact", "float64")
    assert sql(tmp_path / "own.db", "SELECT size, time_ms FROM best") == [
        ("height=50,width=70,filter=3", found["time_ms"])
    ]
    assert "nearest_size" in cltune("best", *common, "--size", "1080x1920").stdout
    assert not db.exists()


def test_other_searches_are_history_and_lead_the_next(db, device, tmp_path):
    valley = tmp_path / "valley.py"
    valley.write_text((DATA / "many.py").read_text().replace("range(100)", "range(20)"))
    timed = [({"A": a, "B": b}, 1 if a == 13 else 9) for a in (13, 2) for b in (1, 7)]
    store(db, valley, device, None, ({}, 9), *timed, objective="kernel")
    second = tuner.search(valley, device=device, size=2000, objective="kernel", trials=2, seed=0)
    assert second.trials[1].config["A"] == 13

    with open_reader(db) as reader:
        history = reader.history(Problem(catalog.resolve(valley), second.size, device, "kernel"))
    assert [len(trials) for trials in history] == [5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--space convolutoin", "Did you mean 'convolution'?"),
        ("--space missing.py", "There is no file"),
        ("--size big", "Cannot read the size"),
        ("--size 0x5", "out of range"),
        ("--size 1x2x3x4", "too many parts"),
        ("--size depth=3", "Unknown dimension 'depth'"),
        ("--size filter=33", "from 1 to 31 rows"),
        ("--size 1000000x1000000", "Choose a smaller size"),
        ("--dtype int8", "takes float32, float64, uint8, uint16 or int16"),
        ("--dtype real", "is not a dtype"),
        ("--memory persistent", "Choose from copy"),
        ("--set vec=3", "Choose from 1, 2, 4, 8, 16"),
        ("--set vex=4", "Did you mean 'vec'?"),
        ("--set vec", "NAME=VALUE"),
        ("--set vec=1 --set window=true", "No config is feasible"),
        ("--trials 0", "from 1 up"),
        ("--time nan", "Give seconds"),
        ("--seed -1", "Give a whole number"),
        ("--input image=missing.npy", "Cannot read"),
        ("--input image=notes.txt", "not a whole .npy file"),
        ("--input image=objects.npy", "not a whole .npy file"),
        ("--input weights=colour.npy", "must have 2 axes"),
        ("--input picture=colour.npy", "no input 'picture'"),
        ("--space notes.py", "notes.py, line 1: NameError"),
        ("--sampler exhaustive", "too many to try"),
        ("--db .", "is a folder"),
    ],
)
def test_a_wrong_request_exits_2(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("notes.txt", "notes.py"):
        (tmp_path / name).write_text("words")
    np.save("objects.npy", np.array([{}]))
    np.save("colour.npy", np.ones((4, 4, 3), np.float32))
    request = ["search", "--device", "cpu", "--space", "convolution", *arguments.split()]
    result = cltune(*request, status=2)
    assert result.stdout == ""
    assert message in result.stderr


@pytest.mark.parametrize("name", ["best", "export", "check", "compare", "report", "replay"])
def test_a_command_that_only_reads_needs_its_database(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    message = cltune(name, "--space", "add", "--db", "tpyo.db", status=2).stderr
    assert "The database tpyo.db does not exist" in message
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", ["devices", "spaces", "init k.cl"])
def test_a_command_without_a_database_refuses_one(words):
    assert "No such option" in cltune(*words.split(), "--db", "a.db", status=2).stderr


def test_spaces():
    listed = cltune_json("spaces")
    assert [space["name"] for space in listed] == SPACES
    space = listed[1]
    assert (space["name"], space["params"]["vec"]) == ("convolution", [1, 2, 4, 8, 16])
    assert "height=2048,width=2048,filter=7" in cltune("spaces").stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("co", ["compare"]),
        ("search --space tr", ["transpose"]),
        ("search --device a", ["apu", "all"]),
        ("probe --memory copy,pi", ["copy,pinned"]),
        ("export --format t", ["t4"]),
    ],
)
def test_the_shell_completes(typed, offered):
    line = {"COMP_WORDS": f"cltune {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = CliRunner().invoke(
        main, prog_name="cltune", env={"_CLTUNE_COMPLETE": "bash_complete", **line}
    )
    assert done.stdout.split() == [f"plain,{word}" for word in offered]
