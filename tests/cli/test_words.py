"""What a newcomer reads in the terminal."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from support import DATA, DOUBLE, by_delay, cltune, delaying, store, tune

import tuner
from tuner.frontends import catalog
from tuner.hardware.device import NoSuchDeviceError, matching
from tuner.programs.comparing import Gain
from tuner.programs.summary import _gain_rows
from tuner.space.problem import Problem
from tuner.system import machine
from tuner.text import Detail
from tuner.trial import Timing, Trial, kernel_part, with_interval
from tuner.tuning.usage import Usage

JARGON = "baseline|trial|run-off|roofline|objective |memory_in|starter|template|empty"


def flat(shown):
    return " ".join(str(shown).split())


def line(text, label):
    return re.search(rf"^{label} +(.*)", text, re.M)[1]


def timed(config, *times):
    return with_interval(Trial.timed(config, "ok", [Timing(0, ms, 0) for ms in times]))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    return tune(db=tmp_path_factory.mktemp("words") / "cltune.db")


def test_a_summary_leads_with_the_gain_and_the_winner_in_plain_words(script_times):
    script_times(by_delay)
    result = tune(**delaying(2700, 0))
    assert str(result).splitlines()[2:4] == [
        "Speed      1.00 ms, 28x faster than the untuned kernel (28.0 ms)",
        "Winner     DELAY=0",
    ]
    assert "2 configs (parameter settings)" in str(result)
    assert len(str(result).splitlines()) < 10 and not re.search(JARGON, str(result))
    details = flat(result.details())
    for words in ("95% confidence", "GB/s", "compiling", "No feasible config is left"):
        assert words in details and words not in flat(result)
    for words in ("trial: one config", "baseline: the", "run-off: the end", "feasible: allowed"):
        assert words in details
    x = np.ones(1000, np.float32)
    np.testing.assert_array_equal(
        eval(line(str(result), "In Python"), {"tuner": tuner, "arg1": x}), 2 * x
    )


def test_a_gain_within_noise_is_called_that(searched):
    baseline = timed({"WG": 16}, 1.0, 1.3, 0.9, 1.1, 1.0, 1.2)
    noisy = replace(searched, baseline=baseline, best=timed({"WG": 64}, *[1.0] * 6))
    assert "1.00 ms, within noise of the untuned kernel (1.05 ms)" in str(noisy)
    assert "within noise" in str(tuner.Results([noisy], [], [], []))
    # Without a run-off, as after Ctrl-C, only a large gain counts.
    early = replace(noisy, best=replace(noisy.best, interval_ms=None))
    assert "within noise" in str(early)
    assert "2.1x faster" in str(replace(early, best=replace(early.best, time_ms=0.5)))
    gain = Gain((1.1, 1.0), (0.5, 0.1), 4, None, [], within_noise=["program"])
    assert _gain_rows(gain)[:2] == [
        ("Program", "1.00 s, within noise of the time before (1.10 s)"),
        ("Kernels", "100 ms, 5.0x faster than before (500 ms)"),
    ]


def test_a_summary_gives_the_gain_over_the_default_config(script_times, device):
    space = catalog.resolve("add")
    problem = Problem(space, space.size("64x64"), device, "kernel")
    default, baseline = (kernel_part(each) for each in (problem.default, problem.baseline))

    def ms_of(values):
        if baseline.items() <= values.items():
            return 20
        return 2 if default.items() <= values.items() else 1

    script_times(ms_of)
    result = tuner.search(space, device=device, size="64x64", objective="kernel", trials=8)
    assert result.default in result.finalists
    assert (
        "1.00 ms, 20x faster than the untuned kernel (20.0 ms) The winner is 2.0x faster than "
        "the default config (2.00 ms), cltune's guess for a device without results."
    ) in flat(result)
    assert "The winner is the default config" in str(replace(result, best=result.default))


def test_an_export_says_its_size_and_type(tmp_path):
    request = ["export", "--space", "add", "--size", "height=30", "--out", tmp_path / "add.h"]
    assert re.search(
        r"It was exported for height=30,width=\d+ float32", flat(cltune(*request).stdout)
    )
    assert "Say float32 or float64" in flat(cltune(*request, "--dtype", "float", status=2).stderr)


def test_a_short_program_is_told_what_a_start_costs():
    for seconds, is_told in ((0.3, True), (30, False)):
        rows = _gain_rows(Gain((4 * seconds, seconds), (0.5, 0.1), 4, None, [], within_noise=[]))
        assert ("Start-up" in dict(rows)) == is_told


def test_no_summary_hides_a_warning(searched):
    trials = [Trial({"WG": n}, "compile_error", "no such type") for n in (1, 2)]
    trials.append(Trial({"WG": 4}, "wrong", "5 of 1,000 values differ"))
    notes = ["The check is weak: x is 0.", "Failed in the run-off: WG=8", Detail("Routine.")]
    result = replace(searched, trials=trials, notes=notes)
    many = tuner.Results([result], [], [], [])
    for text in map(flat, (result, many)):
        assert "1 config gave a wrong result. 5 of 1,000 values differ" in text
        assert "2 configs did not compile. For example: no such type" in text
        assert notes[0] in text and "Routine" not in text
        assert "run-off: the end of a search" in text
    assert "Routine" in many.details()


@pytest.mark.parametrize("size", ["777", pytest.param("n=10..900", marks=pytest.mark.soak)])
def test_the_printed_python_and_command_use_the_winner(tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    text = (DATA / "many.py").read_text().replace("dims=", "any_size=True, dims=")
    (tmp_path / "many.py").write_text(text)
    request = ["--space", "many.py", "--device", "cpu", "--db", "my own.db", "--trials", 2]
    done = cltune("search", *request, "--size", size, "--memory", "copy", "--verbose")
    assert "Sampler" in done.stdout
    assert re.search("^(Transfers|Config 1|In all) .*inputs.* by copy", done.stdout, re.M)
    assert not re.search(JARGON, done.stderr)
    load, _, arguments = line(done.stdout, "In Python").rpartition("(")
    tuned, x = eval(load), np.ones(777, np.float32)
    np.testing.assert_array_equal(eval(f"tuned({arguments}"), 2 * x)
    assert tuned.found.match in ("exact", "rule")
    assert repr(tuned) == f"<Tuned many(x) on {tuned.found.device}>"
    cltune(*shlex.split(line(done.stdout, "In C"))[1:])
    assert re.search(r"match: exact|n=10\.\.900", (tmp_path / "many_tuned.h").read_text())


@pytest.mark.parametrize(
    ("space", "size", "call"),
    [
        ("reduction", "30x40,axis=0", "(a, axis=0)"),
        ("reduction", "30x40,axis=0,batch=3", "(a, axis=1)"),
        ("convolution", "30x40x3,channels=3,border=wrap", "(image, weights, border='wrap')"),
        ("hidden", "n=50,rows=7", "(x, a=2.5, size='n=50,rows=7')"),
    ],
)
def test_the_python_line_says_what_the_arrays_do_not_show(device, space, size, call):
    tuner.define(
        name="hidden",
        source=DOUBLE.replace("int n", "int n, float a"),
        kernel="twice",
        dims={"n": 100, "rows": 3},
        args=[
            tuner.Out(np.empty(300, np.float32), shape=("n * rows",)),
            tuner.In(np.ones(100, np.float32), name="x", shape=("n",)),
            "n",
            tuner.Scalar("a", np.float32(2.5)),
        ],
        params={"WG": [16]},
        global_size="n",
    )
    space = catalog.resolve(space)
    assert Usage(space, space.size(size), [device], "call", None, False).python().endswith(call)


def test_a_lookup_is_a_few_lines_that_say_whose_results_it_used(db, device, tmp_path, monkeypatch):
    store(db, "add", device, None, ({"memory_in": "use_host", "chunks": 4}, 2.0))
    own = tuner.best("add", device=device)
    assert len(str(own).splitlines()) < 10 and not re.search(JARGON, str(own))
    assert "inputs by use_host (CL_MEM_USE_HOST_PTR on your array), outputs by copy" in flat(own)
    assert "4 chunks, so that transfers and kernels overlap" in flat(own)
    assert "exact: tuned on this model of device" in flat(own) and "results" not in flat(own)
    tuner.export(device=device, format="results", out=tmp_path / "mine.jsonl")
    monkeypatch.setenv("CLTUNE_DB", str(tmp_path / "other.db"))
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    request = ["best", "--space", "add", "--results", tmp_path / "mine.jsonl", "--device"]
    assert "(from your results file)" in flat(cltune(*request, device.selector).stdout)
    assert "(shipped with cltune)" in flat(cltune(*request, "h100").stdout)


@pytest.mark.parametrize("kind", ["apu", "dgpu", "gpu"])
def test_a_missing_gpu_may_lack_its_runtime(device, kind):
    with pytest.raises(NoSuchDeviceError) as caught:
        matching(kind, [replace(device, kind="cpu")])
    advice = f"The GPU's OpenCL runtime may be missing. {machine.runtime_advice()}"
    assert advice in str(caught.value)
    if kind == "apu" and all(each.kind != kind for each in tuner.devices()):
        assert advice in cltune("search", "--space", "add", "--device", kind, status=2).stderr
    with pytest.raises(NoSuchDeviceError) as caught:
        matching("no such name", [device])
    assert "runtime" not in str(caught.value)


def test_the_help_starts_from_what_the_user_has():
    text = cltune("--help").stdout
    assert re.search("A program.*A kernel.*a built-in.*Options:", text, re.S)
    assert not re.search(r"\w\.\.\.$", text, re.M), "A command's first line is cut off"


def test_an_export_to_a_cl_file_is_the_kernel(tmp_path):
    for name, is_header in (("add.cl", False), ("add.h", True)):
        cltune("export", "--space", "add", "--size", "8x8", "--out", tmp_path / name)
        assert ("add_create" in (tmp_path / name).read_text()) == is_header
