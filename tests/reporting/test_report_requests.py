"""What a report covers, and how it refuses."""

import os
import re
import tracemalloc
from dataclasses import replace

import pytest
from foreign import saved, table
from support import cltune, doubling, store

import tuner
from tuner.reporting import review
from tuner.reporting.page import search_section


def titles(tmp_path, **options):
    text = tuner.report(tmp_path / "report.html", **options).read_text()
    anchors = re.findall(r' id="([^"]+)"', text)
    assert len(anchors) == len({*anchors})
    return re.findall(r'id="search-[^>]*><summary>.*?class="title">(.*?)<', text)


def test_options_choose_the_searches_and_a_repeat_changes_nothing(device, db, tmp_path):
    one, two = (replace(device, id=name, name=name) for name in ("one", "two"))
    store(db, "add", one, "8x8", ({}, 1))
    store(db, "transpose", two, "8x8", ({}, 1))
    store(db, "add", two, "4x4", ({}, 1), objective="kernel")
    every = ["add 4×4 float32 on two", "transpose 8×8 float32 on two", "add 8×8 float32 on one"]
    assert titles(tmp_path) == titles(tmp_path, space=["add", "transpose", "add"]) == every
    assert titles(tmp_path, device=["two", "two"]) == every[:2]
    assert titles(tmp_path, size="8x8") == every[1:]
    assert titles(tmp_path, objective="kernel") == every[:1]
    for options, message in [
        ({"device": ["one", "tow"]}, "no result on a device that matches 'tow'"),
        ({"space": "transpose", "device": "one"}, "no result on a device that matches 'one'"),
        ({"space": ["add", "transpose"], "device": "one"}, "no search of transpose on a device"),
        ({"size": "9x9"}, "No stored search fits"),
        ({"space": "gemm"}, "No search of 'gemm'"),
    ]:
        with pytest.raises(tuner.RequestError, match=message):
            tuner.report(tmp_path / "other.html", **options)
    assert not (tmp_path / "other.html").exists()


def test_an_empty_report_says_how_to_start(tmp_path):
    with pytest.raises(tuner.RequestError, match="nothing to report"):
        tuner.report(tmp_path / "a.html", space="all")


def test_a_search_that_two_files_hold_is_shown_once(device, db, tmp_path, monkeypatch):
    store(db, "add", device, "8x8", ({}, 1))
    files = [tmp_path / name for name in ("a.jsonl", "b.jsonl")]
    for file in files:
        tuner.export(format="results", device=device, out=file)
    monkeypatch.setenv("CLTUNE_RESULTS", os.pathsep.join(map(str, files)))
    assert sum("8×8" in title for title in titles(tmp_path, space="add")) == 2


def test_one_strategy_alone_is_not_called_the_fastest(device, db, tmp_path):
    store(db, "add", device, "8x8", ({}, (1, 1, 1)), ({"vec": 2}, (2, 1, 2)))
    assert "too few strategies have been timed" in tuner.report(tmp_path / "a.html").read_text()


def test_a_stored_name_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "trap.py", "open('sprung', 'w')")
    tuner.import_(saved(tmp_path, "a.csv", table()), space="trap.py", device_name="A")
    assert "trap.py" in tuner.report().read_text()
    assert not (tmp_path / "sprung").exists()


def test_a_long_table_is_thinned_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(search_section, "_MOST_TRIALS", 100)
    rows = "".join(f"{n},{1 + (n - 777) ** 2 if n != 5 else ''}\n" for n in range(1000))
    tuner.import_(saved(tmp_path, "a.csv", "n,time_ms\n" + rows), space="long", device_name="A")
    text = tuner.report(tmp_path / "a.html").read_text()
    assert "This shows 100 of 1,000 trials" in text
    assert all(f'"{n}"' in text for n in (5, *range(760, 795)))


def test_memory_does_not_grow_with_trials_that_are_not_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(search_section, "_MOST_TRIALS", 100)
    monkeypatch.setattr(review, "MOST_COMPARED", 100)
    monkeypatch.setattr(review, "_MOST_FITTED", 100)

    def peak(count):
        db = tmp_path / f"{count}.db"
        for name, step in (("A", 1), ("B", -1)):
            configs = [f"{n % 16},{n // 16 % 16},{n // 256}" for n in range(count)][::step]
            rows = "".join(f"{config},{1 + at}\n" for at, config in enumerate(configs))
            file = saved(tmp_path, "a.csv", "a,b,c,time_ms\n" + rows)
            tuner.import_(file, space="long", device_name=name, db=db)
        tracemalloc.start()
        page = tuner.report(tmp_path / "a.html", db=db)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # Each winner is the other device's slowest config, and its time there is still known.
        assert "the winner of B loses 100% of the speed on A" in page.read_text()
        return most

    # The first report loads modules.
    _, few, many = map(peak, (256, 512, 2048))
    # Holding a trial takes over 500 bytes.
    assert many - few < 50 * 2 * (2048 - 512)


@pytest.mark.parametrize(
    "search",
    [
        "space = tuner.define(**doubling())\ntuner.search(space)",
        "tuner.search_many([tuner.define(**doubling())])",
        "try:\n    tuner.tune(**doubling())\nexcept Exception:\n    raise SystemExit",
        "try:\n    tuner.tune(**doubling())\nexcept:\n    pass\nundefined",
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "with Pool() as pool:\n    pool.submit(tuner.tune, **doubling())",
        "f = tuner.load(tuner.define(**doubling()), tune=9)\nf(np.ones(1000, 'float32'))",
    ],
)
def test_no_command_lets_a_space_file_search(search, device, db, tmp_path):
    store(db, tuner.define(**doubling()), replace(device, id="other"), None, ({}, 1))
    script = saved(tmp_path, "script.py", f"import tuner\nfrom support import *\n{search}\n")
    done = cltune("compare", "--space", script)
    assert "starts a search, which was not run" in done.stderr
    assert len(tuner.read_trials()) == 1


def test_a_file_that_only_searches_a_built_in_space_is_refused(db, tmp_path):
    script = saved(tmp_path, "script.py", "import tuner\ntuner.search('add')\n")
    done = cltune("search", "--space", script, status=2)
    assert "line 2, starts a search before the file has defined a space" in done.stderr
    assert not db.exists()
