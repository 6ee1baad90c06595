"""What follows from a probe's figures, in a few sentences."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tuner.probe.roofline import bandwidth_gbs
from tuner.probe.tables import number

Figures = Mapping[str, Any]

# Smaller differences are within the noise of a shared machine.
_NEAR, _FAR = 0.85, 3


def advice(figures: Figures) -> list[str]:
    memory = {name: own for name, own in figures.get("memory", {}).items() if own}
    parts = (_copies(memory), _calls(memory), _traps(memory), _shapes(figures), _units(figures))
    return [sentence for part in (*parts, _pointers(figures)) for sentence in part]


def _listed(names: Iterable[str], last: str = "and") -> str:
    *others, final = names
    return f"{', '.join(others)} {last} {final}" if others else final


def _copies(memory: Figures) -> Iterator[str]:
    verdicts = {name: own["zero_copy"]["verdict"] for name, own in memory.items()}
    if free := [name for name, verdict in verdicts.items() if verdict == "yes"]:
        yield (
            f"{_listed(free)} {'are' if free[1:] else 'is'} zero-copy here: write inputs and read "
            "outputs in that memory itself, as a stream does."
        )
    elif set(verdicts.values()) == {"no"}:
        fastest = _cheapest({name: _per_byte(own, "zero_copy") for name, own in memory.items()})
        yield (
            "None of the measured strategies is zero-copy here, so keep data on the device between "
            f"kernels. For frames that the host writes in place, use {_listed(fastest, 'or')}."
        )
    if unclear := [name for name, verdict in verdicts.items() if verdict == "unclear"]:
        yield f"The cost of {_listed(unclear)} grows with the size, but by less than a copy would."


def _cheapest(costs: Mapping[str, float]) -> list[str]:
    return [name for name, cost in costs.items() if _NEAR * cost <= min(costs.values())]


def _per_byte(own: Figures, *parts: str) -> float:
    return float(sum(own[part]["ms"][str(own["bytes"])] for part in parts) / own["bytes"])


def _calls(memory: Figures) -> Iterator[str]:
    costs = {name: _per_byte(own, "upload", "download") for name, own in memory.items()}
    best = min(costs, key=costs.__getitem__, default="copy")
    if "copy" not in costs or len(costs) < 2:
        return
    if costs[best] > _NEAR * costs["copy"]:
        yield "For large arrays of your own, nothing is clearly faster than plain copies."
    elif not (memory[best]["upload"]["gbs"] or memory[best]["download"]["gbs"]):
        yield f"For arrays of your own, {best} moves nothing at all."
    else:
        gain = costs["copy"] / costs[best]
        names = _listed(_cheapest(costs), "or")
        yield f"For large arrays of your own, use {names}: up to {gain:.1f}x as fast as copy."


def _traps(memory: Figures) -> Iterator[str]:
    for key, warning in (
        ("host_read_input_gbs", "The host reads input buffers of {} slowly: only write to them."),
        ("host_read_gbs", "The host reads {} slowly, which makes it poor for outputs."),
        ("device_read_gbs", "Kernels read {} slowly: use it only for data that is read once."),
    ):
        fastest = max((own[key] for own in memory.values()), default=0)
        if slow := [name for name, own in memory.items() if _FAR * own[key] < fastest]:
            yield warning.format(_listed(slow))


def _shapes(figures: Figures) -> Iterator[str]:
    rows = figures.get("shapes", {}).items()
    rates = {(group, width): rate for group, row in rows for width, rate in row.items() if rate}
    if not rates:
        return
    group, width = max(rates, key=rates.__getitem__)
    enough = _NEAR * rates[group, width]
    scalar = [size for (size, lanes), rate in rates.items() if lanes == "1" and rate >= enough]
    others = (
        f"Scalar code comes near that with groups of {_listed(scalar, 'or')}."
        if scalar
        else "Scalar code stays behind at every group size."
    )
    yield f"A copy is fastest with groups of {group} and vectors of {width}. {others}"


def _units(figures: Figures) -> Iterator[str]:
    bandwidth, local = bandwidth_gbs(figures), figures.get("local")
    if bandwidth and (single := figures.get("arithmetic", {}).get("float32")):
        ridge = single["multiply_add_gflops"] / bandwidth
        yield f"A float32 kernel with under {number(ridge)} operations a byte is bound by memory."
        ratios = {n: r["native"] / r["full"] for n, r in single.items() if isinstance(r, Mapping)}
        if faster := [f"native_{n} ({ratio:.1f}x)" for n, ratio in ratios.items() if ratio > 1.5]:
            yield f"Where accuracy allows, {_listed(faster)} will pay."
    if bandwidth and local:
        yield (
            f"Local memory is read at {number(local['read_gbs'] / bandwidth)}x the rate of global "
            "memory. Caches may give as much, so let a search say whether staging pays."
        )


def _pointers(figures: Figures) -> Iterator[str]:
    hops = {name: ns for name, ns in figures.get("hop_ns", {}).items() if name != "indices"}
    if working := [name for name, ns in hops.items() if ns]:
        yield f"Kernels can follow the host's pointers in {_listed(working)} memory."
    elif len(hops) == 3:
        yield "The device has no shared virtual memory: link structures by indices."
