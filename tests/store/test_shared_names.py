"""Spaces that share a name each get their own results."""

import json

import pytest
from support import store

import tuner

SOURCE = """
kernel void fill(global float *y, float a, int n)
{
    if (get_global_id(0) < n)
        y[get_global_id(0)] = a;
}
"""
# How the second T1 file differs from the first.
DIFFERENCES = {
    "source": {"KernelFile": "other.cl"},
    "options": {"CompilerOptions": ["-DOTHER"]},
    "size": {"size": 128},
    "values": {"values": "[4, 8]"},
    "grid": {"GlobalSize": {"X": "256"}},
    "integer": {"n": 32},
    "float": {"a": 3},
}


def t1(path, values="[1, 2]", size=64, a=2, n=64, **kernel):
    parameters = [{"Name": "WG", "Type": "int", "Values": values}]
    arguments = [
        {"Name": "y", "Type": "float", "MemoryType": "Vector", "Size": size},
        {"Name": "a", "Type": "float", "MemoryType": "Scalar", "FillValue": a},
        {"Type": "int32", "MemoryType": "Scalar", "FillValue": n},
    ]
    specification = {
        "Language": "OpenCL",
        "KernelName": "fill",
        "KernelFile": "fill.cl",
        "GlobalSize": {"X": "64"},
        "LocalSize": {"X": "WG"},
        "Arguments": arguments,
        **kernel,
    }
    configuration = {"TuningParameters": parameters}
    path.write_text(
        json.dumps({"ConfigurationSpace": configuration, "KernelSpecification": specification})
    )
    return str(path)


@pytest.fixture(params=DIFFERENCES)
def pair(request, tmp_path, db, device):
    """The first file's trials took 5 and 6 seconds. The second's are later and faster."""
    (tmp_path / "fill.cl").write_text(SOURCE)
    (tmp_path / "other.cl").write_text(SOURCE.replace("= a", "= -a"))
    first = t1(tmp_path / "first.json")
    second = t1(tmp_path / "second.json", **DIFFERENCES[request.param])
    low, high = (4, 8) if request.param == "values" else (1, 2)
    store(db, first, device, None, ({"WG": 1}, 5000), ({"WG": 2}, 6000), objective="kernel")
    store(db, second, device, None, ({"WG": low}, 4000), ({"WG": high}, 3000), objective="kernel")
    return first, second


def test_a_comparison_shows_the_files_own_winner(pair):
    shown = [tuner.compare(file).devices[0] for file in pair]
    assert [(each.time_ms, each.trials) for each in shown] == [(5000, 2), (3000, 2)]


@pytest.mark.soak
def test_a_report_keeps_the_files_apart(pair, tmp_path):
    alone = tuner.report(tmp_path / "first.html", space=pair[0]).read_text("utf-8")
    assert "5,000 ms" in alone
    assert "3,000 ms" not in alone
    both = tuner.report(tmp_path / "both.html", space=pair).read_text("utf-8")
    assert all(text in both for text in ("5,000 ms", "3,000 ms", "first.json", "second.json"))


def test_a_file_that_was_not_searched_gets_no_results_but_its_name_does(tmp_path, db, device):
    (tmp_path / "fill.cl").write_text(SOURCE)
    store(db, t1(tmp_path / "first.json"), device, None, ({}, 5))
    with pytest.raises(tuner.RequestError, match=r"another space has that name.*--space fill$"):
        tuner.compare(t1(tmp_path / "second.json", n=32))
    assert tuner.compare("fill").devices[0].time_ms == 5


def test_a_file_with_a_built_in_name_gets_no_starter_results(tmp_path, db, device, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    (tmp_path / "fill.cl").write_text(SOURCE)
    file = t1(tmp_path / "mine.json", KernelName="gemm")
    store(db, file, device, None, ({}, 5))
    assert [each.time_ms for each in tuner.compare(file).devices] == [5]


@pytest.mark.parametrize("format", ["t4", "csv", "results"])
def test_an_export_has_the_files_own_trials(pair, tmp_path, device, format):
    for file, times in zip(pair, ([5000, 6000], [3000, 4000]), strict=True):
        tuner.export(file, format=format, device=device, out=tmp_path / "exported")
        replayed = tuner.replay(tmp_path / "exported", sampler="exhaustive")
        assert sorted(replayed.times_ms) == times


@pytest.mark.soak
def test_lookups_and_checks_take_the_files_own_winner(pair, device, request):
    first = pair[0]
    # Each call can set a float, so a winner for one value of it serves the others.
    if request.node.callspec.id != "float":
        assert tuner.export(first, format="json", device=device).found.time_ms == 5000
    checked = tuner.check(first, device=device)
    assert [(each.stored_ms, each.status) for each in checked.winners] == [(5000, "ok")]


@pytest.mark.soak
def test_a_check_leaves_out_another_files_winner_at_another_size(tmp_path, db, device):
    for name, values, n in (("first", [1, 2], 64), ("second", [4, 8], 128)):
        (tmp_path / f"{name}.toml").write_text(
            f"name = 'fill'\nsource = '''{SOURCE}'''\nkernel = 'fill'\nglobal_size = 'n'\n"
            f"local_size = 'WG'\nargs = ['y', 'float32(2)', 'n']\nparams.WG = {values}\n"
            f"dims.n = {n}\nbuffers.y = {{ role = 'out', shape = ['n'] }}\n"
        )
        store(db, tmp_path / f"{name}.toml", device, None, ({}, 5000), objective="kernel")
    checked = tuner.check(tmp_path / "first.toml", device=device)
    assert [(each.config, each.status) for each in checked.winners] == [({"WG": 1}, "ok")]
    assert "n=64" in tuner.export(tmp_path / "first.toml", format="csv").text
