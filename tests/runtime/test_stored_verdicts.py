"""A stored verdict holds only for what it judged. Other configs are checked before they serve."""

import dataclasses
import functools
import gc
import inspect
import os
import subprocess
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import DATA, cltune, doubling, sql, statuses, store

import tuner
from tuner.frontends import catalog, registry
from tuner.runtime import verification
from tuner.space.problem import Problem

X, Y = np.random.default_rng(0).random((2, 1000), np.float32) + 1
BLEND = """
__kernel void blend(__global float *y, __global const float *x, float beta)
{
    const int i = get_global_id(0);
    y[i] = SHORTCUT ? x[i] : x[i] + beta * y[i];
}
"""


def blending(beta, **changes):
    return {
        "source": BLEND,
        "kernel": "blend",
        "args": [tuner.InOut(Y), tuner.In(X), np.float32(beta)],
        "params": {"SHORTCUT": [1, 0]},
        "global_size": 1000,
        "reference": lambda y, x: x + beta * y,
        **changes,
    }


def tuned(beta):
    return tuner.tune(**blending(beta), device="cpu", objective="kernel", trials=9)


def test_a_winner_that_ignores_a_scalar_is_not_served_once_that_matters(script_times):
    script_times(lambda values: 2 - values["SHORTCUT"])
    assert tuned(0).best.config == {"SHORTCUT": 1}
    space = tuner.define(**blending(0.5))
    with pytest.warns(RuntimeWarning, match="SHORTCUT=1 failed its check"):
        blended = tuner.load(space, device="cpu", exact=True)(Y.copy(), X)
    np.testing.assert_allclose(blended, X + 0.5 * Y, 1e-6)

    again = tuned(0.5)
    assert statuses(again, "SHORTCUT") == {0: "ok", 1: "wrong"}
    assert "Not resumed: 2 stored trials" in str(again)


def test_a_right_config_is_found_behind_many_faster_wrong_ones(device, db):
    space = tuner.define(**blending(0, params={"SHORTCUT": [1, 2, 0], "UNUSED": range(9)}))
    timed = [({"SHORTCUT": 1 + n % 2, "UNUSED": n // 2}, 1.0 + n) for n in range(18)]
    store(db, space, device, None, *timed, ({"SHORTCUT": 0, "UNUSED": 8}, 99.0))
    sql(db, "UPDATE trials SET status = 'slow' WHERE time_ms = 99")
    changed = tuner.define(**blending(0.5, params=space.params))
    with pytest.warns(RuntimeWarning) as warned:
        assert tuner.best(changed, device=device, exact=True).config["SHORTCUT"] == 0
    assert len(warned) == 2


def test_a_winner_of_the_first_release_is_checked_once_and_keeps_its_trials(db, tmp_path):
    log = tmp_path / "calls"

    def reference(y, x):
        with log.open("a") as file:
            file.write(".")
        return x

    def load():
        before = log.read_text()
        space = tuner.define(**blending(0, reference=reference))
        np.testing.assert_array_equal(tuner.load(space, device="cpu", exact=True)(Y.copy(), X), X)
        return log.read_text() != before

    options = {"device": "cpu", "objective": "kernel", "trials": 9}
    tuner.tune(**blending(0, reference=reference), **options)
    assert not load()
    for table in ("trials", "finalists"):
        sql(db, f"UPDATE {table} SET plan_key = substr(plan_key, 1, 33)")
    assert [load(), load()] == [True, False]
    assert tuner.tune(**blending(0, reference=reference), **options).resumed == 2


def whole_space(**changes):
    buffer = {"name": "y", "role": "out", "shape": ["n"], **changes.pop("buffer", {})}
    scratch = {"name": "s", "role": "scratch", "shape": [4], **changes.pop("scratch", {})}
    launch = {"kernel": "k", "global_size": lambda n: n, "local_size": 8}
    launch["args"] = ["y", "x", "s", changes.pop("scalar", np.float32(1)), tuner.Local(4)]
    source = {"source": "__kernel void k() {}"} if "template" not in changes else {}
    fill = changes.pop("own_fill", None)
    arguments = {
        **source,
        "params": {"P": [1, 2]},
        "dims": {"n": 2**20},
        "buffers": [
            tuner.Buffer("x", "in", ["n"], fill=fill),
            *(tuner.Buffer(**b) for b in (buffer, scratch)),
        ],
        "launches": [tuner.Launch(**{**launch, **changes.pop("launch", {})})],
        "reference": lambda x: x,
        "any_size": True,
        "split": tuner.Split("n"),
    }
    return tuner.Space(changes.pop("name", "whole"), **{**arguments, **changes})


# For each argument of `Space`, changes that can alter a result or its check.
EFFECTIVE = {
    "source": [{"source": "__kernel void k() { }"}],
    "template": [{"template": "__kernel void k() {}"}],
    "options": [{"options": "-cl-fast-relaxed-math"}],
    "dims": [{"dims": {"n": 2**21}}],
    "dtypes": [{"dtypes": ["float64"]}],
    "reference": [
        {"reference": lambda x: -x},
        {"reference": None},
        {"reference": whole_space()},
        {"reference": whole_space(source="__kernel void k() { ; }")},
        {"reference": whole_space(baseline={"P": 2})},
        {"reference": whole_space(scalar=np.float32(2))},
    ],
    "verify": [{"verify": lambda got, expected: True}, {"verify": np.allclose}],
    "mismatches": [{"mismatches": 0.1}],
    "fill": [{"fill": lambda rng, n: np.ones(n)}],
    "scalars": [
        {"scalars": [tuner.Scalar("a", value, test_values=tests)], "scalar": "a"}
        for value, tests in [(1.0, []), (2.0, []), (1.0, [3])]
    ],
    "rtol": [{"rtol": 1e-3}, {"rtol": {"y": 1e-3}}],
    "atol": [{"atol": 1e-3}, {"atol": lambda x: 1e-3}, {"atol": np.full(1, 1e-3)}],
    "repeat": [{"repeat": 3}, {"repeat": 4}],
    "swap": [{"repeat": 3, "swap": ("x", "y")}],
    "alignment": [{"alignment": 64}],
    "split": [{"split": tuner.Split("n", halo=1)}, {"split": tuner.Split("n", combine="max")}],
    "buffers": [
        {"own_fill": lambda rng, shape: 1},
        {"buffer": {"role": "inout"}},
        {"buffer": {"dtype": "int32"}},
        {"buffer": {"shape": ["n", 1]}},
        {"scratch": {"zeroed": True}},
        {"scratch": {"shape": [5]}},
    ],
    "constants": [{"constants": {"a": a}, "scalar": "float32(a)"} for a in (3, 4)],
    "launches": [
        {"scalar": np.float32(0.5)},
        {"scalar": lambda: np.float32(0.25)},
        {"scalar": lambda n: np.float32(n / 2**20)},
        {"scalar": np.float64(1)},
        {"scalar": np.complex64(1j)},
        {"scalar": np.ones(1, "f4,i4")[0]},
        {"scalar": None},
        {"scalar": tuner.Sampler()},
        {"scalar": tuner.Sampler(filter="linear")},
        {"launch": {"repeat": 2}},
        {"launch": {"repeat": 2, "swap": ("x", "y")}},
        {"launch": {"kernel": "other"}},
        {"launch": {"global_size": lambda n: 2 * n}},
        {"launch": {"local_size": 16}},
        {"launch": {"args": ["y", "x", "s", np.float32(1), tuner.Local(8)]}},
    ],
}
HARMLESS = {
    "name": "other",
    "description": "More words",
    "params": {"P": [1, 2, 3]},
    "constraints": [lambda P: P < 2],
    "size_limits": {"even": lambda n: n % 2 == 0},
    "baseline": {"P": 2},
    "flops": 5,
    "traffic": 5,
    "include_dirs": [DATA],
    "any_size": True,
    "any_shape": False,
    # A rewrite counts through the source and the launches of the configs that have it.
    "rewrite": False,
    "arrange": lambda *inputs: None,
    "default_config": lambda n: {"P": 2},
    "optional_dims": {"unused": 1},
}


def test_each_field_of_a_space_voids_a_verdict_or_cannot_change_a_result(device):
    from tuner.space.fingerprint import check_key, verdict_key

    def keys(**changes):
        space = whole_space(**changes)
        problem = Problem(space, space.size(), device, "call")
        config = {**problem.baseline, "P": 1, "chunks": 4}
        return problem.plan(config).key, verdict_key(problem, config, check_key(space))

    assert {*EFFECTIVE, *HARMLESS} == {*inspect.signature(tuner.Space).parameters}
    changes = [change for listed in EFFECTIVE.values() for change in listed]
    assert len({keys(), *(keys(**change) for change in changes)}) == 1 + len(changes)
    assert {keys(**{name: value}) for name, value in HARMLESS.items()} == {keys()}
    assert keys(reference=None) != keys(reference=None, baseline={"P": 2})


def test_each_field_of_a_plan_counts(device):
    from tuner.space.fingerprint import fingerprint

    def variants(thing):
        if dataclasses.is_dataclass(thing):
            for field in dataclasses.fields(thing):
                for changed in variants(getattr(thing, field.name)):
                    yield dataclasses.replace(thing, **{field.name: changed})
        elif isinstance(thing, tuple) and thing:
            for i, item in enumerate(thing):
                yield from ((*thing[:i], each, *thing[i + 1 :]) for each in variants(item))
        else:
            yield "changed"

    space = whole_space()
    problem = Problem(space, space.size(), device, "call")
    plan = problem.outline({**problem.baseline, "chunks": 4})
    prints = [fingerprint(each) for each in (plan, *variants(plan))]
    assert len(set(prints)) == len(prints) > 100


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x


def references(k):
    """Ways for a reference to get at a constant."""
    settings = types.ModuleType("settings")
    settings.K, table, nested = k, np.full(5000, 1.0), {"deep": [{k, "one", "two", "three"}]}
    table[2500] = k
    scope = {"__name__": "own", "K": k, "settings": settings, "functools": functools}
    exec(
        "def helper(x): return K * x\n"
        "def through_a_helper(x): return helper(x)\n"
        "def of_a_module(x): return settings.K * x\n"
        "def in_a_comprehension(x): return [K * v for v in x]\n"
        "cached = functools.cache(lambda: K)\n"
        "def of_a_cache(x): return cached() * x\n"
        "class Holder: VALUE = K\n"
        "def of_a_class(x): return Holder.VALUE * x\n"
        "def recursive(x): return recursive(x[1:]) if len(x) else K\n",
        scope,
    )
    names = "helper through_a_helper of_a_module in_a_comprehension of_a_cache of_a_class recursive"
    return [
        *(scope[name] for name in names.split()),
        lambda x: k * x,
        lambda x: table * x,
        lambda x: nested["deep"],
        lambda x, factor=k: factor * x,
        lambda x, *, factor=k: factor * x,
        functools.partial(np.multiply, k),
        np.vectorize(lambda v: k * v),
        Scaler(k),
        Scaler(k).__call__,
    ]


def test_a_reference_counts_with_all_that_it_reads():
    from tuner.space.fingerprint import fingerprint

    first, same, other = ([*map(fingerprint, references(k))] for k in (2, 2, 3))
    assert first == same
    assert len({*first, *other}) == 2 * len(first)

    script = (
        "from test_stored_verdicts import references\n"
        "from tuner.space.fingerprint import fingerprint\n"
        "print(*map(fingerprint, references(2)))"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment
    )
    assert printed.decode().split() == first


def test_a_changed_constant_of_the_reference_is_noticed(device, db):
    def space(factor):
        return tuner.define(**doubling(params={"WG": [16]}, reference=lambda x: factor * x))

    store(db, space(2), device, None, ({}, 1.0))
    with pytest.raises(tuner.NotTunedError, match="is right at"), pytest.warns(RuntimeWarning):
        tuner.load(space(3), device=device)(X)


def indexed(name, body, reference, dtype):
    return tuner.Space(
        name,
        source=f"""__kernel void k(__global float *y, __global const float *x,
                                   __global const {dtype[:-2]} *at, int n)
                   {{ const int i = get_global_id(0); if (i < n) {{ {body} }} }}""",
        dims={"n": 300},
        params={"WG": [16, 32]},
        buffers=[
            tuner.Buffer("x", "in", ["n"]),
            tuner.Buffer("at", "in", ["n"], dtype=dtype),
            tuner.Buffer("y", "out", ["n"]),
        ],
        launches=[
            tuner.Launch(
                "k", args=["y", "x", "at", "n"], global_size=lambda n: n, local_size=lambda WG: WG
            )
        ],
        reference=reference,
        any_size=True,
    )


def test_a_gather_is_checked_on_the_callers_indices(device, db):
    gather = indexed("gather", "y[i] = x[at[i]];", lambda x, at: x[at], "int32")
    store(db, gather, device, None, ({}, 1.0))
    at = np.random.default_rng(0).permutation(100).astype(np.int32)
    with pytest.raises(tuner.RequestError, match=r"filled x, at with random values.* fill="):
        tuner.export(gather, device=device, size=100)
    np.testing.assert_array_equal(tuner.load(gather, device=device)(X[:100], at), X[at])


def test_sorted_floats_are_checked_on_the_callers_data(device, db):
    body = "int j = 0; while (j < n && at[j] < x[i]) j++; y[i] = j;"
    ranks = indexed("ranks", body, lambda x, at: np.searchsorted(at, x), "float32")
    store(db, ranks, device, None, ({}, 1.0))
    at = np.sort(Y[:100])
    ranked = tuner.load(ranks, device=device)(X[:100], at)
    np.testing.assert_array_equal(ranked, np.searchsorted(at, X[:100]))


def test_a_kernel_of_ones_own_does_not_replace_a_built_in_space(device, monkeypatch):

    monkeypatch.setattr(registry, "_defined", {})
    tuner.define(**doubling(name="add"))
    with pytest.warns(UserWarning, match="means the built-in space"):
        assert "vec" in tuner.best("add", device=device).config


def test_a_file_runs_again_only_when_it_or_what_it_reads_has_changed(device, tmp_path, capsys):
    path, values = tmp_path / "own.py", tmp_path / "first.txt"
    reading = 'print("ran"); first = int(Path(__file__).with_name("first.txt").read_text())\n'
    text = (DATA / "many.py").read_text().replace('"A": range(100)', '"A": [first]')
    path.write_text(f"from pathlib import Path\n{reading}{text}")
    for first in (7, 42):
        values.write_text(str(first))
        assert {tuner.best(path, device=device).config["A"] for _ in range(5)} == {first}
        assert capsys.readouterr().out == "ran\n"


def test_a_lookup_keeps_no_space_alive(device):
    spaces = weakref.WeakSet()
    for _ in range(5):
        spaces.add(space := tuner.define(**doubling()))
        tuner.best(space, device=device)
    gc.collect()
    assert len(spaces) == 1


@pytest.mark.parametrize("last_resort_at", [100, 256])
def test_a_last_resort_is_judged_only_at_its_own_size(device, monkeypatch, last_resort_at):
    space, sizes = catalog.resolve("add"), []

    def wrong_at_100(problem, *rest):
        sizes.append(problem.size.dims["width"])
        return verification.Verdict("wrong" if sizes[-1] == 100 else "")

    monkeypatch.setattr(verification, "verify", wrong_at_100)
    cache = verification.VerdictCache("scope")
    for width in (64, 100, 256):
        problem = Problem(space, space.size((64, width)), device, "kernel")
        cache.verdict(problem, problem.baseline, verification.CallData(), width == last_resort_at)
    assert sizes == [64, 100, 256]


def test_a_command_warns_of_a_wrong_winner_in_one_plain_line(device, db, tmp_path):
    (file := tmp_path / "blend.py").write_text(
        "import numpy as np, tuner\n"
        "x = np.linspace(1, 2, 1000, dtype='f4')\n"
        f"space = tuner.define(source={BLEND!r}, kernel='blend', params={{'SHORTCUT': [0, 1]}},\n"
        "    args=[tuner.InOut(x), tuner.In(x), np.float32(2)], global_size=1000)"
    )
    store(db, file, device, None, ({"SHORTCUT": 1}, 1.0))
    sql(db, "UPDATE finalists SET plan_key = ''")
    (line,) = cltune("best", "--space", file, env={}).stderr.splitlines()
    assert line.startswith("Warning: blend: SHORTCUT=1")
