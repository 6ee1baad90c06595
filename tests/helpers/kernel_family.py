"""Turns kernels that compute the same thing, and a kind of data, into a tuner definition."""

from dataclasses import dataclass, field

import numpy as np

import tuner

C_TYPES = {"float16": "half", "float32": "float", "float64": "double", "uint8": "uchar"}

DATA = {
    "uniform": lambda rng, n: rng.random(n),
    "normal": lambda rng, n: rng.standard_normal(n),
    "two decimals": lambda rng, n: rng.random(n).round(2),
    "constant": lambda rng, n: np.full(n, 0.1),
    "whole": lambda rng, n: rng.integers(256, size=n),
    "sine": lambda rng, n: np.sin(np.linspace(0, 20, n)),
    "offset": lambda rng, n: 100 + rng.standard_normal(n),
    "wide": lambda rng, n: 10 ** rng.uniform(-12, 12, n),
    "mostly huge": lambda rng, n: np.where(rng.random(n) < 0.001, 1, 1e9) * rng.uniform(1, 2, n),
    "a few near zero": lambda rng, n: np.where(
        np.arange(n) % 10_007, rng.uniform(0.1, 1, n), np.geomspace(1e-7, 1e-5, n)
    ),
    "-10 to 60": lambda rng, n: rng.uniform(-10, 60, n),
    "-40 to 80": lambda rng, n: rng.uniform(-40, 80, n),
    "-6 to 6": lambda rng, n: rng.uniform(-6, 6, n),
}


@dataclass
class Family:
    name: str
    reference: object
    data: tuple
    right: dict
    wrong: dict
    n: int = 100_003
    # The number of outputs, and of work-items.
    outputs: int | None = None
    items: int | None = None
    dtype: str = "float32"
    out_dtype: str | None = None
    tolerance: dict = field(default_factory=dict)

    @property
    def bodies(self):
        return {**self.right, **self.wrong}

    def arguments(self, data, seed=0):
        """For `tuner.define`. One program holds all bodies, so that the table compiles quickly."""
        rng = np.random.default_rng(seed)
        x = DATA[data](rng, self.n).astype(self.dtype)
        w = rng.standard_normal(self.n).astype(self.dtype if x.dtype.kind == "f" else "int32")
        y = np.empty(self.outputs or self.n, self.out_dtype or self.dtype)
        cases = "".join(
            f"case {v}: {{ {body} }} break;\n" for v, body in enumerate(self.bodies.values())
        )
        y_type, x_type, w_type = (C_TYPES.get(a.dtype.name, "int") for a in (y, x, w))
        return {
            "name": self.name,
            "source": f"""
                __kernel void k(__global {y_type} *y, __global const {x_type} *x,
                                __global const {w_type} *w, int n, int v)
                {{
                    const int i = get_global_id(0);
                    switch (v) {{ {cases} }}
                }}""",
            "kernel": "k",
            "args": [
                tuner.Out(y),
                tuner.In(x),
                tuner.In(w),
                np.int32(self.n),
                lambda V: np.int32(V),
            ],
            "params": {"V": range(len(self.bodies))},
            "global_size": self.items or y.size,
            "reference": self.reference,
            **self.tolerance,
        }
