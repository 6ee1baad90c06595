"""The geometry that the shipped templates share: those of built-in spaces and of lines."""

from pathlib import Path
from typing import Any

import numpy as np

from tuner import folders

IMAGE = ("height", "width")
# SciPy's names. borders.mako has their code.
BORDERS = ("constant", "nearest", "reflect", "mirror", "wrap")


def template(name: str) -> Path:
    return folders.TEMPLATES / "kernels" / f"{name}.cl.mako"


def steps(length: int, step: int) -> int:
    """The number of steps that cover the length: a division that rounds up."""
    return -(-length // step)


def element_count(height: int, width: int) -> np.int64:
    return np.int64(height * width)


def group_count(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> int:
    """The parameter counts groups per compute unit, so that a config also suits a larger chip."""
    return int(min(groups_per_unit * device.compute_units, steps(height * width, group * vec)))


def grid_size(
    groups_per_unit: int, group: int, vec: int, height: int, width: int, device: Any
) -> int:
    return group * group_count(groups_per_unit, group, vec, height, width, device)


# A long sum is cut into parts for more groups. `second_stage` in sums.mako adds the parts.

# The second stage reads whole vectors, so the buffer of parts needs this many elements more.
PADDING = 16


def span_of_a_part(length: int, groups: int, groups_per_unit: int, least: int, device: Any) -> int:
    """The terms in a part, so that about `groups_per_unit` groups run. It is a multiple of `least`.

    `groups` is the number of groups without a split.
    """
    parts = max(groups_per_unit * device.compute_units // groups, 1)
    return steps(steps(length, parts), least) * least


def adding_group(device: Any) -> int:
    return 16 if device.kind == "cpu" else int(min(256, device.max_group_size))


def outputs_of_a_group(count: int, device: Any) -> int:
    """Few outputs go to many groups, whose spare work-items share the parts."""
    if device.kind == "cpu":
        return 16
    return min(count, 8 * steps(count, 16 * device.compute_units), adding_group(device))


def adding_grid(count: int, device: Any) -> int:
    lanes = 16 if device.kind == "cpu" else 1
    return steps(count, lanes * outputs_of_a_group(count, device)) * adding_group(device)
