"""Cuts a long sum into parts for more groups. `second_stage` in sums.mako adds the parts."""

from typing import Any

from ._common import steps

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
