"""`probe`. OpenCL loads when it is called."""

import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tuner.hardware.device import Device, Selector
from tuner.probe.advice import advice
from tuner.probe.tables import report
from tuner.space import declarations
from tuner.space.argument_types import checked


@dataclass(frozen=True, repr=False)
class Probe:
    """`print(probe)` gives the tables and the advice. docs/probe.md describes `figures`."""

    device: Device
    figures: Mapping[str, Any]
    seconds: float

    @property
    def advice(self) -> list[str]:
        return advice(self.figures)

    def __repr__(self) -> str:
        return report(self.device, self.figures, self.advice, self.seconds)


@checked()
def probe(
    *,
    device: Selector = None,
    memory: str | Sequence[str] | None = None,
    quick: bool = False,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Probe:
    """Measures a device's memory and compute units, and stores the figures."""
    from tuner.measure.health import choose
    from tuner.probe import schedule
    from tuner.store.database import database_path, writing
    from tuner.store.writer import add_probe

    started, chosen = time.monotonic(), choose(device)
    wanted = {} if memory is None else {"memory": memory}
    strategies = declarations.narrow_choices({"memory": tuple(chosen.memory)}, wanted)["memory"]
    with writing(database_path(db)) as opened, _announcer(progress) as announce:
        figures = schedule.run(chosen, [*map(str, strategies)], quick, announce)
        add_probe(opened, chosen, figures)
    return Probe(chosen, figures, time.monotonic() - started)


@contextmanager
def _announcer(progress: bool | None) -> Iterator[Any]:
    """A line for each step, and no animation: its thread would disturb the timings."""
    shown = sys.stderr.isatty() if progress is None else progress
    # Older Windows consoles know no escape codes.
    back, end = (f"\r{' ' * 40}\r", "") if sys.stderr.isatty() else ("", "\n")

    def announce(label: str) -> None:
        if shown:
            print(f"{back}Measuring {label}", end=end, file=sys.stderr, flush=True)

    try:
        yield announce
    finally:
        print(back * shown, end="", file=sys.stderr, flush=True)
