import os
import subprocess
import sys
from dataclasses import replace

import pytest
from operations import SPACES
from support import cltune, cltune_json, sql, store

import tuner
from tuner import folders
from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.store import results_file
from tuner.store.database import writing


def other(device, name, **changes):
    return replace(device, id=name, name=name, **changes)


def test_each_step_gives_way_to_the_one_before(device, db):
    def asked():
        found = tuner.best("add", device=device, size="512x512", objective="call")
        return found.match, found.config["group"], found.config["vec"]

    unlike = "dgpu" if device.kind == "cpu" else "cpu"
    store(db, "add", other(device, "far", kind=unlike), "512x512", ({"vec": 16}, 1.0))
    assert asked() == ("default", *((64, 16) if device.kind == "cpu" else (256, 4)))
    steps = [
        ("other_objective", device, "512x512"),
        ("same_kind", other(device, "a", vendor="A", architecture="a"), "512x512"),
        ("same_vendor", other(device, "b", architecture="b"), "512x512"),
        ("same_architecture", other(device, "c"), "512x512"),
        ("other_driver", replace(device, driver="older"), "512x512"),
        ("nearest_size", device, "9x9"),
        ("exact", device, "512x512"),
    ]
    for number, (match, tuned_on, size) in enumerate(steps):
        with pytest.raises(tuner.NotTunedError, match=r"Run: cltune search .* --objective call"):
            tuner.best("add", device=device, size="512x512", objective="call", exact=True)
        config = {"group": [64, 128][number % 2], "vec": 2 ** (number // 2)}
        objective = "stream" if match == "other_objective" else "call"
        store(db, "add", tuned_on, size, (config, 1.0), objective=objective)
        assert asked() == (match, *config.values())
    assert tuner.best("add", device=device, size="512x512", exact=True).match == "exact"


def test_the_nearest_size_goes_by_shape_and_prefers_the_dtype(device, db):
    for size, vec in (("16x4096", 2), ("4096x16", 4), ("256x256", 8)):
        store(db, "add", device, size, ({"vec": vec}, 1.0))
    sizes = {"30x2000": 2, "2000x30": 4, "900x900": 8}
    assert {s: tuner.best("add", device=device, size=s).config["vec"] for s in sizes} == sizes
    assert tuner.best("add", device=device, size="16x4096", dtype="float64").match == "nearest_size"
    store(db, "add", device, "1x1", ({"vec": 16}, 1.0), dtype="float64")
    assert tuner.best("add", device=device, size="16x4096", dtype="float64").config["vec"] == 16


def test_of_several_devices_the_config_that_suits_all_wins(device, db):
    for name, times in (("a", [1.0, 1.1, 9.0]), ("b", [9.0, 1.2, 1.0]), ("c", [None, 1.3, 1.0])):
        timed = [({"vec": vec}, ms) for vec, ms in zip((2, 4, 8), times, strict=True)]
        store(db, "add", other(device, name), "512x512", *timed)
    assert tuner.best("add", device=device).config["vec"] == 4


def test_winners_by_another_metric_have_no_say(device, db):
    for name, metric, times in (("a", "x", [9.0, 1.2, 1.0]), ("b", "y", [1.0, 1.1, 9.0])):
        timed = [({"vec": vec}, ms) for vec, ms in zip((2, 4, 8), times, strict=True)]
        store(db, "add", other(device, name), "512x512", *timed, objective=f"call:{metric}")
    assert tuner.best("add", device=device, objective="x").config["vec"] == 8


def test_a_borrowed_config_is_cut_to_what_this_device_and_size_allow(device, db):
    host = {"memory_in": "persistent", "memory_out": "pinned", "chunks": 32}
    timed = [({"group": 1024, **host}, 1.0), ({"group": 64, **host}, 2.0)]
    store(db, "add", other(device, "large"), "4096x4096", *timed)
    found = tuner.best("add", device=replace(device, max_group_size=256), size="300x300")
    wanted = {"group": 64, "memory_in": "copy", "memory_out": "pinned", "chunks": 4}
    assert found.config.items() >= wanted.items()


@pytest.mark.parametrize("name", SPACES)
def test_with_the_starter_results_every_answer_is_feasible(device, monkeypatch, name):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    space = catalog.resolve(name)
    limits = {"max_group_size": 64, "local_memory": 4096, "vector_width": 1, "max_image": (0, 0)}
    for kind in ("cpu", "dgpu", "apu"):
        asking = other(device, "small", kind=kind, architecture="new", **limits)
        for size, dtype in (("1x1", space.dtypes[0]), ("1081x1919", space.dtypes[-1])):
            found = tuner.best(name, device=asking, size=size, dtype=dtype)
            problem = Problem(space, space.size(size, dtype), asking, found.objective)
            assert found.config in problem.domain


@pytest.mark.parametrize(("width", "is_borrowed"), [(8, True), (4, False), (32, False)])
def test_a_cpu_borrows_from_other_sizes_only_at_its_own_vector_width(
    device, monkeypatch, width, is_borrowed
):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    asking = other(device, "new", kind="cpu", architecture="new", vector_width=width)
    # Only the results of today's templates serve other sizes.
    shipped = results_file.read(folders.RESULTS / "amd-epyc-pocl-3.1-debian.jsonl")
    current = {
        x.space for x in shipped.rules if x.fingerprint == catalog.resolve(x.space).fingerprint
    }
    assert current
    for name in current:
        found = tuner.best(name, device=asking, size="1500x1500")
        assert (found.match != "default") == is_borrowed, name


def test_an_outdated_result_is_marked_and_loses_to_a_current_one(device, db):
    store(db, "add", device, "64x64", ({"vec": 4}, 1.0))
    sql(db, "UPDATE searches SET fingerprint = 'old'")
    found = tuner.best("add", device=device, size="64x64")
    assert (found.match, found.outdated, found.config["vec"]) == ("exact", True, 4)
    request = ["best", "--device", device.index, "--space", "add", "--size", "64x64"]
    assert "outdated" in cltune(*request).stdout
    assert "outdated source" in cltune(*request, "--exact", status=1).stderr
    store(db, "add", device, "80x80", ({"vec": 8}, 1.0))
    report = cltune_json(*request)
    assert (report["match"], report["outdated"], report["config"]["vec"]) == (
        "nearest_size",
        False,
        8,
    )


def test_an_outdated_starter_result_serves_only_its_own_size(device, db, tmp_path, monkeypatch):
    store(db, "add", device, "64x64", ({"vec": 2}, 1.0))
    sql(db, "UPDATE searches SET fingerprint = 'old'")
    assert tuner.best("add", device=device, size="80x80").match == "nearest_size"
    (tmp_path / "shipped").mkdir()
    tuner.export(format="results", device=device, out=tmp_path / "shipped" / "lab.jsonl")
    db.unlink()
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.setattr(folders, "RESULTS", tmp_path / "shipped")
    matches = [tuner.best("add", device=device, size=size).match for size in ("64x64", "80x80")]
    assert matches == ["exact", "default"]


def test_an_answer_is_the_callers_own_and_follows_a_running_search(device, db):
    store(db, "add", device, "64x64", ({"vec": 4}, 1.0))
    tuner.best("add", device=device).config["vec"] = 99
    assert tuner.best("add", device=device).config["vec"] == 4
    with writing(db) as held_open:
        held_open.execute("SELECT * FROM runs").fetchall()
        store(db, "add", device, "64x64", ({"vec": 8}, 1.0))
        assert db.with_name("cltune.db-wal").stat().st_size
        assert tuner.best("add", device=device).config["vec"] == 8


def test_stored_text_never_reaches_a_kernel(device, db):
    store(db, "convolution", device, None, ({"vec": 4}, 1.0))
    for table in ("trials", "finalists"):
        sql(db, f"UPDATE {table} SET config = json_set(config, '$.weights_in', ?)", "global; oops")
    assert "oops" in sql(db, "SELECT config FROM best")[0][0]
    assert tuner.best("convolution", device=device).match == "default"


def test_a_lookup_needs_no_right_to_write_and_leaves_no_trace(device, tmp_path):
    folder = tmp_path / "odd ?#% name"
    assert tuner.best("add", device=device, db=folder / "x.db").match == "default"
    assert not folder.exists()
    store(folder / "x.db", "add", device, "64x64", ({"vec": 4}, 1.0))
    before = [(path, path.read_bytes()) for path in folder.iterdir()], folder.stat().st_mtime_ns
    (folder / "x.db").chmod(0o444)
    folder.chmod(0o555)
    script = (
        "import sys, tuner; heavy = {'optuna', 'scipy', 'pyopencl', 'sqlite_utils'}\n"
        "print(sorted(heavy & set(sys.modules)))\n"
        "print(tuner.best('add', db=sys.argv[1]).match, tuner.best('convolution').starter)\n"
        "print(sorted(heavy & set(sys.modules)))"
    )
    # Root ignores permissions unless it gives that power up.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    command = [*plain, sys.executable, "-Pc", script, folder / "x.db"]
    printed = subprocess.check_output(
        command, text=True, env={**os.environ, "CLTUNE_STARTER_RESULTS": ""}
    )
    folder.chmod(0o755)
    assert printed.splitlines() == ["[]", "exact True", "['pyopencl']"]
    after = [(path, path.read_bytes()) for path in folder.iterdir()], folder.stat().st_mtime_ns
    assert after == before
