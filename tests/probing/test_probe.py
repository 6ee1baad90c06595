import copy
import json
import sys
from dataclasses import replace

import pytest
from rich.console import Console
from support import cltune, cltune_json, doubling, pretending, sql

import tuner
from tuner.errors import VariantError
from tuner.opencl.program import Program
from tuner.probing import experiments, probe
from tuner.probing.figures import advice, roofline
from tuner.probing.harness import Harness
from tuner.store import results_file
from tuner.store.starter import starter_results

MEASURED = ["copy", "alloc_host", "use_host", "svm_coarse"]


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    path = tmp_path_factory.mktemp("probed") / "cltune.db"
    request = ["--device", "cpu", "--quick", "--memory", ",".join(MEASURED), "--db", path]
    # Half of the usual buffers, which is still well above the caches of a core.
    return path, cltune_json("probe", *request, env=pretending(max_mem_alloc_size=2**26))


def leaves(figures):
    for value in figures.values():
        yield from leaves(value) if isinstance(value, dict) else [value]


@pytest.mark.soak
def test_pocl_shares_host_memory_and_copies_for_copy(probed):
    figures = probed[1]["figures"]
    assert figures["failures"] == {}
    verdicts = {
        name: own and own["zero_copy"]["verdict"] for name, own in figures["memory"].items()
    }
    lacking = {"persistent": None, "svm_system": None}
    assert verdicts == {**dict.fromkeys(MEASURED, "yes"), "copy": "no", **lacking}
    assert figures["memory"]["use_host"]["upload"]["gbs"] is None
    assert figures["hop_ns"]["svm_coarse"] > 0
    assert "alloc_host, use_host and svm_coarse are zero-copy" in probed[1]["advice"][0]
    parts = ("access", "local", "atomics", "arithmetic", "launch", "shapes")
    assert all(rate is None or rate > 0 for part in parts for rate in leaves(figures[part]))


@pytest.mark.soak
def test_it_is_stored_exported_and_used_by_a_search(probed, tmp_path):
    path, printed = probed
    assert json.loads(sql(path, "SELECT figures FROM probes")[0][0]) == printed["figures"]
    result = tuner.tune(**doubling(), device="cpu", objective="kernel", trials=1, db=path)
    assert result.roofline.limit == "memory"
    assert "of the limit that memory sets, which the probe" in result.details()
    cltune(
        "export", "--device", "cpu", "--format", "results", "--db", path, "--out", tmp_path / "r"
    )
    exported = results_file.read(tmp_path / "r")
    assert (exported.probe, len(exported.searches)) == (printed["figures"], 1)


@pytest.mark.soak
def test_what_a_device_lacks_is_not_a_zero(probed, device):
    figures = copy.deepcopy(probed[1]["figures"])
    figures["arithmetic"]["float64"] = figures["shapes"]["256"]["4"] = None
    figures["hop_ns"] |= dict.fromkeys(["svm_coarse", "svm_fine"])
    del figures["atomics"]
    figures["failures"]["atomics"] = "crash: The worker died."
    text = str(tuner.Probe(device, figures, 1.0))
    assert "a plain write or read of a device buffer" in text
    rows = {line.split()[0]: line for line in text.splitlines() if line}
    assert all("not supported" in rows[name] for name in ("multiply-add", "256", "persistent"))
    assert "atomics: crash" in text
    assert "no shared virtual memory" in text
    assert roofline(figures, "float64", 1e9, 1e6) is None


def test_the_roofline_takes_the_longer_time():
    figures = {
        "access": {"coalesced": {"read_gbs": 100.0, "write_gbs": 50.0}},
        "arithmetic": {"float32": {"multiply_add_gflops": 1000.0}},
    }
    assert vars(roofline(figures, "uint8", None, 2e8)) == {
        "least_ms": 2,
        "limit": "memory",
        "rate": 100,
    }
    assert roofline(figures, "float32", 3e9, 2e8).least_ms == 3


def test_a_verdict_can_be_unclear():
    verdicts = [experiments.copy_verdict(ms, 10) for ms in (-0.1, 0.2, 1, 9)]
    assert verdicts == ["yes", "yes", "unclear", "no"]


@pytest.mark.parametrize(
    ("experiment", "right", "flawed"),
    [
        (
            experiments.patterns,
            "i < VECTORS; i++)\n        sum",
            "i < VECTORS - 1; i++)\n        sum",
        ),
        (experiments.atomics, "round < rounds", "round < rounds - 1"),
        (experiments.local_memory, "even += odd;", ""),
        (
            lambda harness: experiments.arithmetic(harness, "float32"),
            "x3 = x3 * factor + addend;",
            "",
        ),
    ],
)
def test_a_kernel_that_drops_work_is_caught(queue, device, monkeypatch, experiment, right, flawed):

    def spoilt(queue, plan):
        assert right in plan.source
        return Program(queue, replace(plan, source=plan.source.replace(right, flawed)))

    monkeypatch.setattr(sys.modules[Harness.__module__], "Program", spoilt)
    harness = Harness(queue, lambda: None, replace(device, max_buffer=2**22), quick=True)
    with pytest.raises(VariantError, match="gave a wrong result"):
        experiment(harness)


def test_a_failing_experiment_leaves_the_others(device, monkeypatch):
    planned = [
        probe.Experiment(("broken",), experiments.linked_list, ("no such strategy",)),
        probe.Experiment(("launch",), experiments.launches),
    ]
    monkeypatch.setattr(probe, "_planned", lambda device, memory: planned)
    figures = probe.run_experiments(device, [], True, lambda label: None)
    assert figures["failures"]["broken"].startswith("crash")
    assert figures["launch"]["latency_us"] > 0


@pytest.mark.parametrize(
    ("is_terminal", "progress", "is_shown"),
    [(False, None, False), (False, True, True), (True, None, True), (True, False, False)],
)
def test_steps_are_named_on_a_terminal_or_when_asked(
    monkeypatch, capsys, is_terminal, progress, is_shown
):
    monkeypatch.setattr(Console, "is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    with probe._announcer(progress) as announce:
        announce("memory copy")
        printed = capsys.readouterr()
    assert (printed.out, "Measuring memory copy" in printed.err) == ("", is_shown)


def test_a_strategy_that_is_not_offered_is_refused(db):
    with pytest.raises(tuner.RequestError, match="Choose from copy"):
        tuner.probe(device="cpu", memory="x")
    assert not db.exists()


def test_the_shipped_probes_are_whole_and_give_advice(device, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    probed = [results for results in starter_results() if results.searches]
    assert len(probed) == 5
    for results in probed:
        assert results.probe["failures"] == {}
        sentences = advice(results.probe)
        assert max(map(len, repr(tuner.Probe(device, results.probe, 1)).splitlines())) <= 100
        assert ("None of the measured" in sentences[0]) == (results.device.kind == "dgpu")
