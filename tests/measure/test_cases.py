"""The revealing cases, and which calls a check covers."""

import warnings

import numpy as np
import pytest
from hidden_errors import (
    CALLS,
    HIDDEN,
    LONG,
    NO_TAIL,
    RNG,
    SIZES,
    doubling_rows,
    row_sums,
    stepping,
    variants,
    whole,
)
from support import cltune, soak_except, sql

import tuner
from tuner.measure import client
from tuner.opencl.program import Program
from tuner.runtime.verification import verify
from tuner.space.problem import Problem

QUICK = {"device": "cpu", "objective": "kernel", "sampler": "exhaustive", "trials": 9}
pytestmark = pytest.mark.filterwarnings("ignore:.*failed its check")


@pytest.fixture(autouse=True)
def the_fast_config_leads(script_times):
    script_times(lambda values: 1 if values.get("FAST") else 1.5)


@pytest.fixture
def workers(monkeypatch, new_workers):
    """Has an item for each worker that starts, and so for each check."""
    started, start = [], client.WorkerClient.__init__
    monkeypatch.setattr(
        client.WorkerClient, "__init__", lambda *given: started.append(1) or start(*given)
    )
    return started


def failures(space):
    """Why each finalist failed, by whether it is the fast one."""
    return {
        t.config["FAST"]: t.message for t in tuner.search(space, **QUICK).finalists if not t.right
    }


@pytest.mark.parametrize("name", soak_except(SIZES, "at most 1,024 columns"))
def test_a_check_at_one_size_does_not_cover_a_size_at_which_a_kernel_can_break(name):
    changes, shape = SIZES[name]
    space = row_sums(**changes)
    assert tuner.search(space, **QUICK).best.config["FAST"]
    for each in ((9, 610), shape):
        x = RNG.random(each, np.float32)
        np.testing.assert_allclose(tuner.load(space)(x), x.sum(1), rtol=1e-4)


@pytest.mark.soak
def test_a_size_at_which_all_configs_are_wrong_is_refused():
    with pytest.raises(tuner.NotTunedError, match="No known config of k is right at rows=8"):
        tuner.load(row_sums(right="min(cols, 1024)"))(np.ones((8, 3000), np.float32))


@pytest.mark.soak
def test_a_check_covers_shorter_sizes_in_later_processes_and_no_longer_ones(workers):
    space = row_sums(fast="cols")
    for shape, checks in [((40, 3000), 1), ((33, 2999), 1), ((1, 1), 1), ((20, 4000), 1)]:
        tuner.load(space, config={"FAST": 1})(np.ones(shape, np.float32))
        assert len(workers) == checks
    tuner.load(space, config={"FAST": 1})(np.ones((3, 4200), np.float32))
    assert len(workers) == 2


@pytest.mark.soak
def test_the_baseline_stands_in_where_the_reference_would_take_too_long(device, monkeypatch):
    monkeypatch.setattr("tuner.runtime.verification._REFERENCE_SECONDS", 1e-4)
    widths = []
    space = row_sums(reference=lambda x: widths.append(x.shape[1]) or x.sum(1))
    problem = Problem(space, space.size((8, 30_000)), device, "kernel")
    assert "wrong or unwritten" in verify(problem, {"FAST": 1}).error
    assert max(widths) < 1024


@pytest.mark.parametrize("name", soak_except(HIDDEN, "no tail"))
def test_an_error_that_the_data_hides_is_wrong(name):
    assert [*failures(HIDDEN[name]())] == [1]


@pytest.mark.soak
def test_an_application_finds_such_an_error_too():
    with pytest.raises(tuner.NotTunedError, match="With spikes at the ends"):
        tuner.load(HIDDEN["no tail"](), config={"FAST": 1})(np.ones(LONG, np.float32))


@pytest.mark.soak
def test_a_case_that_the_baseline_fails_is_left_out():
    """Both kernels are meant for values under 2, and the spikes are larger."""
    clamped = "for (int j = 0; j < n; j++) s += min(x[j], 2.0f);"
    result = tuner.search(whole(clamped, RNG.random(5000), clamped), **QUICK)
    assert all(trial.right for trial in result.finalists)
    assert any("spikes at the ends of the data was left out" in note for note in result.notes)


@pytest.mark.soak
def test_a_kernel_for_round_sizes_stays_right_at_one():
    space = whole(NO_TAIL, RNG.random(2**17 * 3), dims={"n": 2**17 * 3}, constants={})
    assert not failures(space)


@pytest.mark.parametrize(
    "fast",
    soak_except(
        [
            "steps / 4 * 4",
            "float v = x[i]; for (int s = 0; s < steps; s++) v = 0.99f * v + 1; y[i] = v;",
        ],
        "steps / 4 * 4",
    ),
)
def test_finalists_are_verified_at_other_scalars(fast):
    assert [*failures(stepping(fast)[0])] == [1]


@pytest.mark.parametrize("name", soak_except(CALLS, "a larger count"))
def test_the_first_scalar_of_a_new_class_is_checked(name):
    fast, changes, scalars = CALLS[name]
    space, reference = stepping(fast, **changes)
    assert tuner.search(space, **QUICK).best.config["FAST"]
    x = RNG.random(256, np.float32)
    expected = reference(x, **{"steps": 8, "a": 1, **scalars})
    step = tuner.load(space)
    np.testing.assert_allclose(step(x), reference(x, 8, 1), rtol=1e-4)
    np.testing.assert_allclose(step(x, **scalars), expected, rtol=1e-4)
    np.testing.assert_allclose(next(step.map([x], **scalars)), expected, rtol=1e-4)
    for depth, fixed, each in [(1, scalars, {}), (1, {}, scalars), (2, {}, scalars)]:
        with step.stream(depth=depth, **fixed) as stream:
            with stream.write(**each) as frame:
                frame[...] = x
            with stream.read() as result:
                np.testing.assert_allclose(result, expected, rtol=1e-4)
    step(x)
    assert step.found.config["FAST"]


@pytest.mark.soak
def test_a_scalar_of_a_known_class_needs_no_check(workers):
    space, _ = stepping("steps", steps=100)
    x = np.ones(256, np.float32)
    tuner.load(space, config={"FAST": 1})(x, steps=101, a=0.3)
    for steps, a in [(17, 0.5), (64, 0.01), (127, 0.31), (1, 1)]:
        tuner.load(space, config={"FAST": 1})(x, steps=steps, a=a)
    assert len(workers) == 1


@pytest.mark.parametrize("fast", soak_except(["none", "one"], "none"))
def test_a_finalist_that_ignores_a_pitch_is_wrong(fast):
    assert "With crops" in failures(doubling_rows("both", fast))[1]


@pytest.mark.soak
@pytest.mark.parametrize("heeds", ["none", "both"])
def test_only_a_kernel_that_heeds_its_pitch_gets_a_crop_in_place(heeds, monkeypatch):
    space = doubling_rows(heeds, heeds)
    tuner.search(space, **{**QUICK, "objective": "call", "memory": "use_host"})
    pitches, pitched = [], Program.pitched
    monkeypatch.setattr(Program, "pitched", lambda *given: pitches.append(1) or pitched(*given))
    crop = RNG.random((30, 100), np.float32)[5:25, 7:71]
    np.testing.assert_array_equal(tuner.load(space, config={"FAST": 1})(crop), 2 * crop)
    assert bool(pitches) == (heeds == "both")
    np.testing.assert_array_equal(tuner.load(space)(crop), 2 * crop)


@pytest.mark.soak
def test_a_winner_from_before_the_cases_is_checked_once(db, monkeypatch):
    space = HIDDEN["no tail"]()
    with monkeypatch.context() as old:
        old.setattr("tuner.tuning.scheduler.revealing_cases", lambda *given: [])
        old.setattr("tuner.store.writer.PASSED_CASES", "")
        tuner.search(space, **QUICK)
    sql(db, "UPDATE finalists SET won = config LIKE '%1%'")
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert tuner.load(space)(np.ones(LONG, np.float32)) == LONG
    assert "With spikes" in str(caught[0].message)
    with pytest.warns(RuntimeWarning, match="With spikes"):
        assert tuner.best(space).config["FAST"] == 0


NO_REFERENCE = """
import numpy as np, tuner
x = np.arange(1000, dtype="f4")
space = tuner.define(
    source="kernel void k(global float *y, global const float *x, float a)"
           "{{ int i = get_global_id(0); y[i] = a * x[i] + {term}; }}",
    kernel="k", args=[tuner.Out(x.copy()), tuner.In(x), np.float32({a})],
    params={{"WG": [10, 50]}}, global_size=1000, local_size="WG")
"""


@pytest.mark.soak
@pytest.mark.parametrize("edit", [{"term": 1, "a": 2}, {"term": 0, "a": 3}])
def test_check_does_not_pass_an_edit_that_nothing_can_judge(tmp_path, edit):
    (file := tmp_path / "k.py").write_text(NO_REFERENCE.format(term=0, a=2))
    search = ["search", "--space", file, "--objective", "kernel", "--trials", 2]
    check = ["check", "--space", file, "--tolerance", 1000]
    cltune(*search)
    cltune(*check)
    file.write_text(NO_REFERENCE.format(**edit))
    printed = " ".join(cltune(*check, status=1).stdout.split())
    assert "nothing to check the results against" in printed
    assert "Checked 1 winner: 1 unchecked." in printed
    cltune(*search)
    cltune(*check)


@pytest.mark.soak
def test_a_call_is_checked_where_a_constraint_forbids_the_sizes_on_the_way():
    limit = ["FAST == 0 or cols & (cols - 1) == 0"]
    space = row_sums(fast="min(cols, 1 << 20)", constraints=limit)
    with pytest.raises(tuner.NotTunedError, match="wrong or unwritten"):
        tuner.load(space, config={"FAST": 1})(np.ones((1, 2**22), np.float32))


@pytest.mark.soak
def test_a_scalar_that_had_no_effect_covers_no_other_call():
    fast = "float v = x[i]; for (int s = 0; s < steps; s++) v = 0.99f * v + (s < 16) * a; y[i] = v;"
    step, x = tuner.load(stepping(fast)[0], config={"FAST": 1}), np.ones(256, np.float32)
    step(x, steps=30, a=0)
    with pytest.raises(tuner.NotTunedError, match="steps=30"):
        step(x, steps=30, a=1)


@pytest.mark.soak
def test_a_call_is_not_refused_for_a_default_that_it_does_not_use():
    x, y = np.arange(2000, dtype="f4"), np.empty(512, "f4")
    space = variants(
        *["y[i] = x[start + i];"] * 2,
        "__global float *y, __global const float *x, int start",
        args=[tuner.Out(y), tuner.In(x, ["n"]), tuner.Scalar("start", 1000)],
        global_size=512,
        reference=lambda x, start: x[start : start + 512],
    )
    np.testing.assert_array_equal(tuner.load(space)(x[:600], start=10), x[10:522])


@pytest.mark.soak
@pytest.mark.filterwarnings("ignore:.*check is weak")
def test_a_warm_up_on_zeros_does_not_count_as_a_check():
    x = RNG.integers(100, size=64, dtype="i4")
    space = variants(
        "int s = 0; for (int j = 0; j < n; j++) s += x[j]; *y = s;",
        "int s = 0; for (int j = 0; j < n / 4 * 4; j++) s += x[j]; *y = s;",
        "__global int *y, __global const int *x, int n",
        args=[tuner.Out(x[:1].copy()), tuner.In(x, ["n"]), "n"],
        global_size=1,
        reference=np.sum,
    )
    assert tuner.search(space, **QUICK).best.config["FAST"]
    total = tuner.load(space)
    for value in (0, 0):
        assert total(np.full(63, value, "i4")) == 0
    assert total(x[:63] + 1) == x[:63].sum() + 63


@pytest.mark.soak
def test_kernels_that_rely_on_zeros_or_on_an_order_stay_right():
    lower = row_sums(fast="min(i + 1, cols)", x=np.tril(RNG.random((100, 100)) + 1))
    assert not failures(lower)
    largest = variants(
        "float m = x[i * n]; for (int j = 1; j < n; j++) m = max(m, x[i * n + j]); y[i] = m;",
        "y[i] = x[i * n + n - 1];",
        "__global float *y, __global const float *x, int n",
        args=[
            tuner.Out(np.empty(5, "f4")),
            tuner.In(np.sort(RNG.random((5, 99), "f4")), [5, "n"]),
            "n",
        ],
        global_size=5,
        reference=lambda x: x.max(1),
    )
    assert not failures(largest)
    x = np.sort(RNG.random((5, 701), "f4"))
    np.testing.assert_array_equal(tuner.load(largest, config={"FAST": 1})(x), x[:, -1])


@pytest.mark.parametrize("named", soak_except([True, False], False))
def test_each_value_of_a_choice_gets_its_own_check(named):
    modes = ["a", "b", "c", "d"] if named else range(4)
    space = tuner.Space(
        "modes",
        source="""__kernel void k(__global float *y, __global const float *x, int mode)
                  { y[get_global_id(0)] = x[get_global_id(0)] * (mode == 2 ? 0 : mode); }""",
        params={"WG": [1]},
        dims={"n": 100},
        optional_dims={"mode": modes if named else 0},
        size_limits={"needs more values": lambda n, mode: n >= (1, 2, 4, 8)[mode]},
        buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
        launches=[tuner.Launch("k", args=["y", "x", "mode"], global_size="n", local_size="WG")],
        reference=lambda x, mode=0: x * (modes.index(mode) if mode in modes else mode),
        any_size=True,
    )
    tuned, x = tuner.load(space, device="cpu"), np.ones(50, "f4")
    assert (tuned(x, size={"n": 50, "mode": modes[3]}) == 3).all()
    with pytest.raises(tuner.NotTunedError):
        tuned(x, size={"n": 50, "mode": modes[2]})
