"""The starter results, and results files as such."""

import codecs
from dataclasses import replace

import numpy as np
import pytest
from operations import SPACES, is_right
from support import DOUBLE, ROOT, store

import tuner
from tuner import folders
from tuner.frontends import catalog
from tuner.runtime.relevance import has_like_vectors
from tuner.space.problem import Problem
from tuner.store import results_file
from tuner.store.reader import open_reader

FILES = sorted((ROOT / "results").glob("*.jsonl"))


def test_there_are_results_of_cpus_and_gpus():
    assert {results_file.read(path).device.kind for path in FILES} == {"cpu", "dgpu"}


def test_a_cpu_and_a_gpu_have_rules_for_all_spaces():
    files = map(results_file.read, FILES)
    complete = [each for each in files if sorted({rule.space for rule in each.rules}) == SPACES]
    assert {each.device.kind for each in complete} == {"cpu", "dgpu"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_each_still_answers_on_its_device(path):
    """A result may be outdated by a newer template. Its winner must still be a feasible config."""
    results = results_file.read(path)
    assert sorted({search.space for search in results.searches}) == SPACES
    for stored in results.rules:
        space = catalog.resolve(stored.space)
        for config in stored.rule.configs:
            assert all({**space.defaults, **config}[n] in vs for n, vs in space.params.items())
    for search in results.searches:
        space = catalog.resolve(search.space)
        size = space.size(search.size.dims, search.size.dtype)
        assert size.dims.items() >= search.size.dims.items()
        problem = Problem(space, size, results.device.as_device(results.driver), search.objective)
        winner = next(search.candidates())
        assert problem.adapted(winner.config), space
        assert len(search.trials()) > 1, "Only the baseline was tried"
        for trial in [winner, *search.trials()]:
            config = {**space.defaults, **trial.config}
            assert all(config[name] in values for name, values in space.params.items())
            assert trial.status != "wrong"


def version_of_a_space(newer):
    """The newer one has another source, one more parameter and one more dimension."""
    source = DOUBLE.replace("2 * x[i]", "SCALE == 2 ? 2 * x[i] : 0") if newer else DOUBLE
    shape = ["batch * n"] if newer else ["n"]
    return tuner.Space(
        "growing",
        source=source,
        params={"WG": [16, 32, 64], **({"SCALE": [0, 2]} if newer else {})},
        baseline={"SCALE": 2} if newer else {},
        dims={"n": 256, **({"batch": 1} if newer else {})},
        buffers=[tuner.Buffer("y", "out", shape), tuner.Buffer("x", "in", shape)],
        launches=[
            tuner.Launch(
                "twice", args=["y", "x", f"int32({shape[0]})"], global_size=shape, local_size="WG"
            )
        ],
        reference=lambda x: 2 * x,
        any_size=True,
    )


def test_a_shipped_result_outlives_a_new_source_parameter_and_dimension(
    device, db, tmp_path, monkeypatch
):
    older, newer = version_of_a_space(False), version_of_a_space(True)
    (tmp_path / "shipped").mkdir()
    for number, each in enumerate([device, replace(device, id="other", name="Other")]):
        store(db, older, each, 256, ({"WG": 32}, 1.0), ({"WG": 64}, 2.0))
        tuner.export(format="results", device=each, out=tmp_path / "shipped" / f"{number}.jsonl")
    db.unlink()
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.setattr(folders, "RESULTS", tmp_path / "shipped")

    twice, x = tuner.load(newer, device=device), np.arange(256, dtype=np.float32)
    assert np.array_equal(twice(x), 2 * x)
    found = twice.found
    assert (found.match, found.outdated, found.starter) == ("exact", True, True)
    assert (found.config["WG"], found.config["SCALE"]) == (32, 2)
    assert found.size.dims == {"n": 256, "batch": 1}
    assert tuner.best(newer, device=device, size="batch=4").match == "nearest_size"

    comparison = tuner.compare(newer)
    assert (len(comparison.devices), comparison.template) == (2, older.fingerprint)
    with open_reader(db) as reader:
        history = reader.history(Problem(newer, newer.size(), device, "call"))
    assert [[trial.config["SCALE"] for trial in trials] for trials in history] == [[2, 2], [2, 2]]


@pytest.mark.parametrize("name", ["convolution", "gemm"])
def test_a_new_user_gets_a_tuned_kernel_and_history(device, db, monkeypatch, name):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    rng = np.random.default_rng(0)
    shapes = [(90, 70), (70, 1)] if name == "gemm" else [(90, 7), (7, 7)]
    inputs = [rng.random(shape, np.float32) for shape in shapes]
    tuned = tuner.load(name, device=device)
    assert is_right(name, tuned(*inputs), *inputs)
    assert not db.exists()
    space = catalog.resolve(name)
    with open_reader(db) as reader:
        assert reader.history(Problem(space, space.size(), device, "call"))
        current = [each for each in reader.rules(name) if each.fingerprint == space.fingerprint]
    # For this class of shape, only a rule or the default has a kernel. A CPU needs a rule of its
    # own vector width, and the starter results lack some.
    has_rule = any(has_like_vectors(each, device) for each in current if each.device.kind == "cpu")
    assert tuned.found.starter if has_rule else tuned.found.match == "default"


@pytest.fixture
def exported(device, db, tmp_path):
    timed = [({"vec": 4}, 1.23456), ({"vec": 8}, None), ({"vec": 2}, 2.0)]
    store(db, "add", replace(device, name="Größe"), "64x64", *timed)
    text = tuner.export(format="results", device=replace(device, name="Größe")).text
    db.unlink()
    (tmp_path / "team").mkdir()
    return text


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: (
            "\n" + text.replace("\n", " \n\n").replace(",", ", ").replace(", w", ",w")
        ).encode(),
        lambda text: text.rstrip().replace("\\u00f6", "ö").encode(),
    ],
)
def test_a_folder_of_your_own_backs_the_database(device, exported, tmp_path, monkeypatch, saved):
    (tmp_path / "team" / "lab.jsonl").write_bytes(saved(exported))
    (tmp_path / "team" / "._lab.jsonl").write_bytes(b"\0\5\26\7")
    monkeypatch.setenv("CLTUNE_RESULTS", str(tmp_path / "team"))
    found = tuner.best("add", device=device, size="64x64")
    assert (found.match, found.starter, found.config["vec"], found.time_ms) == (
        "exact",
        True,
        4,
        1.235,
    )
    assert results_file.render(results_file.read(tmp_path / "team" / "lab.jsonl")) == exported


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        (lambda text: "", "does not name the format"),
        (lambda text: text.replace('"version":3', '"version":4'), "needs a newer cltune"),
        (lambda text: text.replace('"winner"', '"best"'), "'winner' is missing"),
        (lambda text: text.replace("1.235", '"fast"'), "holds the wrong kind of value"),
        (lambda text: text.replace("1.235", "0"), "wrong status or time"),
        (lambda text: text[:-20], "Cannot read the results file"),
    ],
)
def test_a_damaged_file_is_named(exported, tmp_path, spoilt, message):
    (tmp_path / "lab.jsonl").write_text(spoilt(exported))
    with pytest.raises(tuner.RequestError, match=message):
        results_file.read(tmp_path / "lab.jsonl").searches[0].trials()


def test_a_file_in_utf_16_is_named(exported, tmp_path):
    (tmp_path / "lab.jsonl").write_text(exported, "utf-16")
    with pytest.raises(tuner.RequestError, match="Save it as UTF-8"):
        results_file.read(tmp_path / "lab.jsonl")
