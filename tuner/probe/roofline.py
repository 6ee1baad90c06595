"""The least time that a piece of work can take, going by a probe's figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Roofline:
    least_ms: float
    # "memory" or "arithmetic", with its measured rate in GB/s or GFLOP/s.
    limit: str
    rate: float


def bandwidth_gbs(figures: Mapping[str, Any]) -> float | None:
    """The most that any kernel of the probe moved."""
    rates = [*figures.get("access", {}).get("coalesced", {}).values()]
    rates += [rate for row in figures.get("shapes", {}).values() for rate in row.values()]
    return max(filter(None, rates), default=None)


def peak_gflops(figures: Mapping[str, Any], dtype: str) -> float | None:
    """Types other than float64 are taken to be computed in float32."""
    unit = figures.get("arithmetic", {}).get("float64" if dtype == "float64" else "float32")
    return unit["multiply_add_gflops"] if unit else None


def roofline(
    figures: Mapping[str, Any], dtype: str, flops: float | None, traffic: float
) -> Roofline | None:
    bandwidth, peak = bandwidth_gbs(figures), peak_gflops(figures, dtype)
    if not bandwidth or (flops and not peak):
        return None
    roofs = [Roofline(traffic / bandwidth / 1e6, "memory", bandwidth)]
    if flops and peak:
        roofs.append(Roofline(flops / peak / 1e6, "arithmetic", peak))
    return max(roofs, key=lambda roof: roof.least_ms)
