"""Kernels that are right on their ordinary test data, and wrong for a call that a user would make.

Each space has a slow config that is right, and a fast one that is not.
"""

import numpy as np

import tuner

RNG = np.random.default_rng(0)


def variants(right, fast, parameters, **space):
    """A slow kernel and a fast one, in one program. Each body sees `i`."""
    space["args"] = [*space["args"], "int32(FAST)"]
    source = f"""__kernel void k({parameters}, int fast) {{
        const int i = get_global_id(0);
        if (fast) {{ {fast} }}
        else {{ for (volatile int k = 0; k < {space.pop("delay", 2000)}; k++); {right} }} }}"""
    return tuner.define(source=source, kernel="k", **{"params": {"FAST": [0, 1]}, **space})


def row_sums(right="cols", fast="min(cols, 1024)", start="i * cols", x=None, **changes):
    body = "float s = 0; for (int j = 0; j < {}; j++) s += x[{} + j]; y[i] = s;"
    x = (RNG.random((8, 600)) if x is None else x).astype("f4")
    return variants(
        body.format(right, "i * cols"),
        body.format(fast, start),
        "__global float *y, __global const float *x, int rows, int cols",
        args=[tuner.Out(x[:, 0].copy(), ["rows"]), tuner.In(x, ["rows", "cols"]), "rows", "cols"],
        global_size="rows",
        local_size=1,
        **{"reference": lambda x: x.sum(1), "delay": 20_000, **changes},
    )


# Changes to `row_sums`, and the shape at which the fast config is then wrong.
SIZES = {
    "at most 1,024 columns": ({}, (8, 3000)),
    "one column too many": ({}, (8, 1025)),
    "at most 1,024 columns, no reference": ({"reference": None}, (8, 3000)),
    "at most 700 rows": ({"fast": "(i < 700 ? cols : 0)"}, (900, 600)),
    "an index of 16 bits": ({"start": "(ushort)(i * cols)", "fast": "cols"}, (150, 600)),
    "at least 16 columns": ({"fast": "(cols < 16 ? 0 : cols)"}, (8, 5)),
}


def whole(fast, x, right="for (int j = 0; j < n; j++) s += x[j];", **changes):
    return variants(
        f"double s = 0; {right} *y = s;",
        f"double s = 0; {fast} *y = s;",
        "__global float *y, __global const float *x, int n",
        args=[tuner.Out(np.empty(1, "f4")), tuner.In(x.astype("f4")), "int32(n)"],
        global_size=1,
        **{"reference": np.sum, "constants": {"n": x.size}, **changes},
    )


LONG = 1_000_015
NO_TAIL = "for (int j = 0; j < n / 16 * 16; j++) s += x[j];"
VARIANCE = """double m = 0; for (int j = 0; j < n; j++) m += x[j] / (double)n;
              for (int j = 0; j < n; j++) s += (x[j] - m) * (x[j] - m) / ({});"""
EXTREME = "s = x[1]; for (int j = {}; j < {}; j++) s = {}(s, (double)x[j]);"
HIDDEN = {
    "no tail": lambda: whole(NO_TAIL, RNG.random(LONG)),
    "no tail, any size": lambda: whole(NO_TAIL, RNG.random(LONG), dims={"n": LONG}, constants={}),
    "no tail, no reference": lambda: whole(NO_TAIL, RNG.random(LONG), reference=None),
    "no tail, sorted": lambda: whole(NO_TAIL, np.arange(LONG)),
    "no tail, falling": lambda: whole(NO_TAIL, np.linspace(2, 1, LONG)),
    "no tail, stated rtol": lambda: whole(NO_TAIL, RNG.random(LONG), rtol=1e-4),
    "no first": lambda: whole("for (int j = 1; j < n; j++) s += x[j];", RNG.random(LONG)),
    "one value for all": lambda: whole("s = x[0] * (double)n;", np.ones(50)),
    "n - 1": lambda: whole(
        VARIANCE.format("n - 1"),
        1000 + RNG.uniform(-1, 1, 2000),
        VARIANCE.format("n"),
        reference=np.var,
    ),
    **{
        f"{name} of {first}..{stop}": lambda name=name, first=first, stop=stop: whole(
            EXTREME.format(first, stop, name),
            RNG.random(5000),
            EXTREME.format(0, "n", name),
            reference=getattr(np, name),
        )
        for name, first, stop in [("max", 0, "n - 1"), ("min", 0, "n - 1"), ("max", 1, "n")]
    },
}


def stepping(fast, right="steps", steps=8, **changes):
    body = "float v = x[i]; for (int s = 0; s < {}; s++) v = 0.99f * v + a; y[i] = v;"

    def reference(x, steps, a):
        return x * 0.99**steps + a * (1 - 0.99**steps) / 0.01

    x = RNG.random(256, np.float32)
    return variants(
        body.format(right),
        fast if ";" in fast else body.format(fast),
        "__global float *y, __global const float *x, int steps, float a",
        args=[
            tuner.Out(x.copy()),
            tuner.In(x),
            tuner.Scalar("steps", steps),
            tuner.Scalar("a", 1.0),
        ],
        global_size=x.size,
        **{"reference": reference, **changes},
    ), reference


CALLS = {
    "a larger count": ("min(steps, 16)", {}, {"steps": 40}),
    "no steps": ("max(steps, 1)", {}, {"steps": 0}),
    "a negative factor": ("(a > 0) * steps", {}, {"a": -2.5}),
    "no reference": ("steps / 4 * 4", {"reference": None}, {"steps": 3}),
    "a reference without scalars": (
        "steps / 4 * 4",
        {"reference": lambda x: x * 0.99**8 + (1 - 0.99**8) / 0.01},
        {"steps": 3},
    ),
}


def doubling_rows(right, fast):
    body = "const int r = i / 64, c = i % 64; y[r * {} + c] = 2 * x[r * {} + c];"
    heeds = {"both": ("(py ? py : 64)", "(px ? px : 64)"), "none": (64, 64)}
    heeds["one"] = ("(px ? px : 64)",) * 2
    x = RNG.random((20, 64), np.float32)
    arrays = [tuner.Out(x.copy(), name="y"), tuner.In(x, name="x")]
    return variants(
        body.format(*heeds[right]),
        body.format(*heeds[fast]),
        "__global float *y, __global const float *x, long py, long px",
        args=[*arrays, tuner.Pitch("y"), tuner.Pitch("x")],
        global_size=x.size,
        reference=lambda x: 2 * x,
    )


def calls():
    """Yields each error's name, its space, and the array and scalars of a call that meets it."""
    for name, (changes, shape) in SIZES.items():
        yield name, row_sums(**changes), RNG.random(shape, np.float32), {}
    for name, make in HIDDEN.items():
        space = make()
        yield name, space, space.examples["arg1"], {}
    steps = {"steps in fours": ("steps / 4 * 4", {}, {"steps": 3}), **CALLS}
    for name, (fast, changes, scalars) in steps.items():
        yield name, stepping(fast, **changes)[0], RNG.random(256, np.float32), scalars
    for heeds in ("none", "one"):
        crop = RNG.random((30, 100), np.float32)[5:25, 7:71]
        yield f"heeds {heeds} of two pitches", doubling_rows("both", heeds), crop, {}
