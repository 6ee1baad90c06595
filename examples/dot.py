"""A space in a file, with two launches: `cltune search --space examples/dot.py`."""

from pathlib import Path

import tuner

shared = tuner.Local(lambda group: 4 * group)

space = tuner.Space(
    "dot",
    template=Path(__file__).with_name("dot.cl.mako"),
    dims={"n": 4_000_000},
    params={
        "group": [64, 1, 16, 256],
        "groups": [64, 8, 1024],
        "sums": [1, 4, 8],
        "contiguous": [False, True],
    },
    buffers=[
        tuner.Buffer("a", "in", ["n"]),
        tuner.Buffer("b", "in", ["n"]),
        tuner.Buffer("parts", "scratch", lambda groups: groups),
        tuner.Buffer("result", "out", []),
    ],
    launches=[
        tuner.Launch(
            "multiply",
            args=["a", "b", "parts", shared, "n"],
            global_size=lambda group, groups: group * groups,
            local_size=lambda group: group,
        ),
        tuner.Launch(
            "finish",
            args=["parts", "result", shared],
            global_size=lambda group: group,
            local_size=lambda group: group,
        ),
    ],
    reference=lambda a, b: a @ b,
    flops=lambda n: 2 * n,
    any_size=True,
)
