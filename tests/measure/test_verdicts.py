"""Searches in which a wrong variant could pass, or a right one fail."""

import re

import numpy as np
import pytest
from support import sql, statuses

import tuner

RNG = np.random.default_rng(0)
X = RNG.random(1000, np.float32) + 1
C_TYPES = {"float32": "float", "int32": "int", "uint8": "uchar"}


def search(body, outputs, inputs, reference, variants=2, **options):
    """`body` sees `i`, the variant `v`, and the arrays by their names."""
    arrays = [f"__global {C_TYPES[x.dtype.name]} *{n}" for n, x in {**outputs, **inputs}.items()]
    return tuner.tune(
        source=f"""__kernel void k({", ".join(arrays)}, int v)
                   {{ const int i = get_global_id(0); {body} }}""",
        kernel="k",
        args=[
            *map(tuner.Out, outputs.values()),
            *map(tuner.In, inputs.values()),
            lambda V: np.int32(V),
        ],
        params={"V": range(variants)},
        reference=reference,
        device="cpu",
        sampler="exhaustive",
        **{
            "global_size": next(iter(outputs.values())).size,
            "objective": "kernel",
            "trials": 9,
            **options,
        },
    )


def rights(result):
    return {trial.config["V"]: trial.right for trial in result.trials}


@pytest.mark.parametrize("atol", [None, {"arg1": 1}])
def test_a_tolerance_for_floats_leaves_integers_exact(atol):
    x = RNG.random(20_000, np.float32)
    x[15_000] = 2
    result = search(
        """int j = 0;
        for (int k = 0; k < 20000; k++) j = x[k] > x[j] ? k : j;
        *most = x[j], *at = j + v;""",
        {"most": np.empty(1, np.float32), "at": np.empty(1, np.int32)},
        {"x": x},
        lambda x: (x.max(), x.argmax()),
        rtol=1e-4,
        atol=atol,
    )
    assert rights(result) == {0: True, 1: atol is not None}
    if atol is None:
        assert re.search(
            r"arg1\[0\] is 15001, and should be 15000.*atol={'arg1'", result.trials[1].message
        )


def test_large_outputs_do_not_excuse_errors_in_small_ones():
    x = np.linspace(-10, 60, 5000, dtype=np.float32)
    body = "y[i] = v && x[i] < 0 ? (i == 123 ? -1e6f : -1000) : exp(x[i]);"
    result = search(body, {"y": x}, {"x": x}, np.exp)
    assert rights(result) == {0: True, 1: False}
    wanted = (
        r"arg0\[123\] is -1e\+06, and should be from 0.0002\d+ to 0.0002\d+\. 715 of 5,000 .* rtol="
    )
    assert re.match(wanted, result.trials[1].message.replace("-1000000.0", "-1e+06"))


def test_a_right_nan_or_infinity_is_not_named_as_the_worst_value():
    x = np.concatenate([np.float32([np.nan, np.inf, 0]), X])
    body = "y[i] = x[i] + v * (i == 700 ? 3 : i == 500);"
    result = search(body, {"y": x}, {"x": x}, lambda x: x)
    assert re.match(r"arg0\[700\] is .* 2 of 1,003 values", result.trials[1].message)


@pytest.mark.parametrize(
    ("body", "x", "reference"),
    [
        (
            "for (int j = 0; j < 1000; j++) y[j] = x[j] > 0.3f ? x[j] : 0;",
            RNG.random(1000).round(2),
            lambda x: np.where(x > 0.3, x, 0),
        ),
        ("for (int j = 0; j < 10007; j++) s += x[j]; *y = s;", np.full(10_007, 0.1), np.sum),
        (
            "for (int j = 0; j < 4998; j++) y[j] = x[j] + x[j + 2] - 2 * x[j + 1];",
            np.sin(np.linspace(0, 6, 5000)),
            lambda x: x[:-2] + x[2:] - 2 * x[1:-1],
        ),
        ("for (int j = 0; j < 1000000; j++) y[j] = s += x[j];", RNG.random(10**6), np.cumsum),
    ],
    ids=["threshold", "equal terms", "Laplacian", "prefix sum"],
)
def test_right_kernels_with_rounding_errors_win(body, x, reference):
    arrays = {"y": np.empty(np.size(reference(x)), np.float32)}, {"x": x.astype(np.float32)}
    result = search(f"float s = 0; {body}", *arrays, reference, variants=1, global_size=1)
    assert result.best.status == "ok"


def test_without_a_reference_the_first_config_sets_the_tolerance_too():
    x = np.sin(np.linspace(0, 6, 5002, dtype=np.float32))
    body = """y[i] = v == 1 ? x[i] + x[i + 2] - 2 * x[i + 1]
                            : x[i] - (v ? 2.0001f : 2) * x[i + 1] + x[i + 2];"""
    result = search(body, {"y": x[2:]}, {"x": x}, None, variants=3)
    assert rights(result) == {0: True, 1: True, 2: False}


def test_variants_that_agree_with_each_other_get_the_tolerance_that_passes():
    def run(**tolerance):
        x = np.linspace(-20, 20, 5000, dtype=np.float32)
        body = "y[i] = v ? log(1 + exp(x[i])) : log(exp(x[i]) + 1);"
        return search(body, {"y": x}, {"x": x}, lambda x: np.logaddexp(0, x), **tolerance)

    with pytest.raises(tuner.CltuneError, match=r"2 configs .* agree with each other") as raised:
        run()
    stated = re.search(r"pass rtol=(\S+), atol=(\S+)\.$", str(raised.value))
    rtol, atol = map(float, stated.groups())
    assert max(rtol, atol) < 1e-5
    assert rights(run(rtol=rtol, atol=atol)) == {0: True, 1: True}


def test_the_tolerance_that_passes_stays_small_where_most_values_are_zero():
    with pytest.raises(tuner.CltuneError, match="only rounding") as raised:
        body = "y[i] = fmax(x[i] - 1.6999f, 0);"
        search(body, {"y": X}, {"x": X}, lambda x: np.maximum(x - 1.7, 0), variants=1)
    rtol, atol = map(float, re.search(r"rtol=(\S+), atol=(\S+)\.$", str(raised.value)).groups())
    assert rtol < 0.01 and atol < 0.001


def test_variants_that_disagree_are_not_said_to_agree():
    with pytest.raises(tuner.CltuneError, match="2 wrong") as raised:
        search("y[i] = x[i] + 1 + v;", {"y": X}, {"x": X}, lambda x: x)
    assert "agree" not in str(raised.value)


@pytest.mark.parametrize(
    ("other", "read"),
    [(X[::-1].copy(), "z[999 - i]"), (1 / X, "1 / z[i]")],
    ids=["layout", "reciprocal"],
)
def test_new_data_keeps_the_relations_between_inputs(other, read, script_times):
    script_times(lambda values: 2 - values["V"])
    body = f"y[i] = v ? {read} : x[i];"
    result = search(body, {"y": X}, {"x": X, "z": other}, lambda x, z: x)
    assert result.best.config == {"V": 1}
    assert {trial.status for trial in result.finalists} == {"ok"}
    assert not any("Failed" in note for note in result.notes)
    assert any("ignores arg2" in note for note in result.notes) == ("/" in read)


@pytest.mark.parametrize("objective", ["kernel", "call"])
def test_what_an_output_held_before_must_not_matter(db, objective, script_times):
    script_times(lambda values: 1 if values["V"] else 2)
    body = """
        y[i] = v == 1 ? (y[i] == 2 * x[i] ? 0 : 2 * x[i]) : v ? fmax(y[i], 2 * x[i]) : 2 * x[i];"""
    result = search(
        body, {"y": X}, {"x": X}, lambda x: 2 * x, 3, objective=objective, memory="copy"
    )
    assert result.best.config["V"] == 0
    failed = {t.config["V"]: t.message for t in [*result.trials, *result.finalists] if not t.right}
    assert objective == "call" or "held large values" in failed[2]
    assert statuses(result, "V")[1] == "wrong" or "held the answer" in failed[1]
    assert sql(db, "SELECT DISTINCT config ->> 'V' FROM runners_up") == [(0,)]


def test_a_result_kept_in_a_scratch_buffer_is_wrong_with_integer_inputs_too(script_times):
    script_times(lambda values: 2 - values["KEEP"])
    space = tuner.Space(
        "kept",
        source="""__kernel void k(__global int *y, __global const int *x, __global int *kept) {
            const int i = get_global_id(0);
            if (!KEEP || kept[i] < 0) kept[i] = 2 * x[i];
            y[i] = kept[i];
        }""",
        dims={"n": 1000},
        dtypes=["int32"],
        params={"KEEP": [0, 1]},
        buffers=[tuner.Buffer(*b, ["n"]) for b in (("y", "out"), ("x", "in"), ("kept", "scratch"))],
        launches=[tuner.Launch("k", args=["y", "x", "kept"], global_size=lambda n: n)],
        reference=lambda x: 2 * x,
    )
    options = {"device": "cpu", "objective": "kernel", "trials": 9, "fresh": True}
    result = tuner.search(space, **options)
    assert result.best.config == {"KEEP": 0}
    assert "After a call on other data" in " ".join(result.notes)
    given = tuner.search(space, inputs={"x": np.arange(1000)}, **options)
    assert "The check is weak: cltune cannot vary your integer inputs" in " ".join(given.notes)


def test_a_strategy_that_leaves_integer_inputs_stale_is_wrong(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from tuner.opencl.strategies import Map\n"
        "def once(self, array, upload=Map.upload):\n"
        "    if not vars(self).get('filled'):\n"
        "        self.filled = upload(self, array) or True\n"
        "Map.upload = once\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    x = np.arange(1000, dtype=np.int32)
    strategies = {"memory_in": "copy,map", "memory_out": "copy"}
    result = search(
        "y[i] = 2 * x[i];", {"y": x}, {"x": x}, lambda x: 2 * x, 1, objective="call", set=strategies
    )
    assert statuses(result, "memory_in") == {"copy": "ok", "map": "wrong"}


@pytest.mark.parametrize(
    ("x", "cause"),
    [(0 * X, "every value of arg1 is 0"), (-X, "fills arg0 with one constant"), (X, None)],
)
def test_a_weak_check_is_noted(x, cause):
    result = search("y[i] = fmax(x[i], 0);", {"y": x}, {"x": x}, lambda x: x.clip(0), 1)
    weak = [note for note in result.notes if note.startswith("The check is weak")]
    assert [cause in note for note in weak] == ([True] if cause else [])


def test_a_first_config_that_gives_nan_is_no_reference():
    body = "y[i] = v == 0 || (v == 1 && i == 5) ? NAN : x[i];"
    result = search(body, {"y": X}, {"x": X}, None, variants=2)
    assert statuses(result, "V") == {0: "wrong", 1: "ok"}
    assert "1 values of arg0 are NaN in the first config" in " ".join(result.notes)
