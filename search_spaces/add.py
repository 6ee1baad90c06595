"""The sum of two arrays, equal to `a + b`."""

import numpy as np

import tuner

from ._common import IMAGE, element_count, steps, template

space = tuner.Space(
    "add",
    description="a + b",
    template=template("add"),
    dims={"height": 4096, "width": 4096},
    dtypes=["float32", "float64"],
    params={
        "vec": [1, 2, 4, 8, 16],
        "group": [1, 16, 64, 128, 256, 512, 1024],
        "items": [1, 2, 4, 8, 16],
        "strided": [False, True],
        "streaming": [False, True],
    },
    baseline={"group": 256},
    default_config=lambda device: (
        {"vec": 16, "group": 64, "items": 4} if device.kind == "cpu" else {"vec": 4}
    ),
    constraints=[
        # Without this, two configs would generate the same code.
        lambda strided, items, group: not strided or (items > 1 and group > 1),
        # A group with less work costs more to start than to run.
        lambda vec, items, group: vec * items * group >= 64,
    ],
    buffers=[
        tuner.Buffer("a", "in", IMAGE),
        tuner.Buffer("b", "in", IMAGE),
        tuner.Buffer("out", "out", IMAGE),
    ],
    launches=[
        tuner.Launch(
            "add",
            args=["a", "b", "out", element_count],
            global_size=lambda height, width, vec, items: steps(height * width, vec * items),
            local_size=lambda group: group,
        )
    ],
    reference=np.add,
    # An addition is correctly rounded, so the result must be exact.
    rtol=0,
    flops=lambda height, width: height * width,
    alignment=16,
    any_size=True,
    any_shape=True,
    split=tuner.Split("height"),
)
