"""The counts of each byte value, equal to `numpy.bincount(a.ravel(), minlength=256)`.

Dimensions:
    height, width: The array is seen as a matrix of this shape.

In a quarter of the test data all bytes are equal, so that a winner is also fast on equal bytes.

Parameters:
    vec: The elements in a vector.
    group: The work-items in a work-group.
    groups_per_unit: The work-groups for each compute unit.
    spread: Whether a work-item's vectors are contiguous, or lie a group or the whole grid apart.
    counters: Global atomics, local atomics, or private counters with no atomics until the end.
    copies: The sets of local or private counters.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tuner
from tuner.space.built_in_geometry import IMAGE, element_count, grid_size, template

BINS = 256
_BLOCK = 2**20


def reference(a: NDArray[Any]) -> NDArray[Any]:
    # Count in blocks, because NumPy converts each byte to a 64-bit integer first.
    blocks = np.array_split(a.ravel(), 1 + a.size // _BLOCK)
    return np.asarray(sum(np.bincount(block, minlength=BINS) for block in blocks))


def noise_and_flat_areas(rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray[Any]:
    """Equal bytes contend for one counter, so a winner must be fast on those too."""
    values = rng.integers(BINS, size=shape, dtype=np.uint8)
    for block in np.array_split(values.reshape(-1), 1 + values.size // _BLOCK):
        block[: len(block) // 4] = block[0]
    return values


def copies_are_used(counters: str, copies: int, vec: int, group: int) -> bool:
    return copies <= {"global": 1, "local": group, "private": vec}[counters]


space = tuner.Space(
    "histogram",
    description="numpy.bincount(a.ravel(), minlength=256)",
    template=template("histogram"),
    dims={"height": 4096, "width": 4096},
    dtypes=["uint8"],
    size_limits={"a count must fit in 32 bits": lambda height, width: height * width < 2**32},
    params={
        "vec": [1, 4, 8, 16],
        "group": [1, 16, 64, 128, 256, 512, 1024],
        "groups_per_unit": [1, 2, 4, 8, 16, 32, 128],
        "spread": ["contiguous", "group", "grid"],
        "counters": ["global", "local", "private"],
        "copies": [1, 2, 4, 8, 16, 32],
    },
    baseline={"group": 256, "groups_per_unit": 4, "spread": "grid"},
    default_config=lambda device: (
        {"vec": 16, "group": 1, "spread": "contiguous", "counters": "private", "copies": 8}
        if device.kind == "cpu"
        else {"vec": 16, "counters": "local", "copies": 8}
    ),
    constraints=[
        lambda spread, group: spread != "group" or group > 1,
        copies_are_used,
        # Each private copy takes 1 KiB. On a CPU, that is on a thread's stack.
        lambda counters, copies, group: counters != "private" or copies * group <= 256,
    ],
    buffers=[
        tuner.Buffer("a", "in", IMAGE, fill=noise_and_flat_areas),
        tuner.Buffer("out", "out", (BINS,), dtype=np.uint32),
    ],
    launches=[
        tuner.Launch("clear", args=["out"], global_size=BINS),
        tuner.Launch(
            "count_bytes",
            args=["a", "out", element_count],
            global_size=grid_size,
            local_size=lambda group: group,
            local_bytes=lambda counters, copies: 4 * BINS * copies * (counters == "local"),
        ),
    ],
    reference=reference,
    alignment=16,
    any_size=True,
    any_shape=True,
    split=tuner.Split("height", combine="sum"),
)
