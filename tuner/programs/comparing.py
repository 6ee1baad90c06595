"""Runs the whole program with and without its winners, and withdraws those that do not hold up."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from tuner.frontends.capture.recording import Recording
from tuner.programs.recorder import Ended, Program
from tuner.programs.tuning import Tuning

_MOST_PAIRS = 5
# More pairs of runs are made while they fit in this time.
_SECONDS = 10.0
# A run is stopped after this many times the recording's time, and this long for building winners.
_PATIENCE, _BUILDING_SECONDS = 3, 60
_MOST_OUTPUT_BYTES = 2**24
# A winner is withdrawn if its kernel took this many times as long in each pair of runs.
_SLOWER = 1.05


@dataclass(frozen=True)
class Run:
    recording: Recording
    ended: Ended
    output: bytes

    def seconds_of(self, kernel: str) -> float:
        return sum(each.seconds for each in self.recording.kernels if each.kernel == kernel)


@dataclass(frozen=True)
class Gain:
    """Medians over the pairs of runs, in seconds: without the winners, and with them."""

    program: tuple[float, float]
    kernels: tuple[float, float]
    pairs: int
    # The first line that the program printed differently, without the winners and with them.
    difference: tuple[str, str] | None
    # The kernels whose winner never ran.
    unused: list[str]


def compare(
    program: Program, first: Ended, tuning: Tuning, say: Callable[[str], None]
) -> Gain | str:
    """Returns the gain, or a sentence on why it is not known. `first` is the recorded run."""
    if not (tuning.tuned or any(each.applied for each in tuning.buffers)):
        return ""
    if not first.by_itself:
        return "The program did not end by itself, so it was not run again with the winners."
    say(f"Running {program.name} with and without the winners")
    limit = _PATIENCE * first.seconds + _BUILDING_SECONDS

    def run(winners: Path | None) -> Run:
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            recording, ended = program.record(Path(folder), limit, output, winners=winners)
            if ended.was_interrupted:
                raise KeyboardInterrupt
            output.seek(0)
            return Run(recording, ended, output.read(_MOST_OUTPUT_BYTES))

    def is_as_recorded(each: Run) -> bool:
        return each.ended.status == first.status and bool(each.recording.kernels)

    # This run fills the driver's cache with the winners. Its time does not count.
    warming, started = run(tuning.folder), time.monotonic()
    pairs: list[tuple[Run, Run]] = []
    while len(pairs) < _MOST_PAIRS and (not pairs or time.monotonic() < started + _SECONDS):
        # The original runs last, so the files that the program leaves behind are its own.
        tuned, plain = run(tuning.folder), run(None)
        if not is_as_recorded(plain):
            return (
                f"Run again as it is, the program {plain.ended or 'launched no kernel'}, so the "
                "winners were not tried in it. It may need its input again, or refuse to replace "
                "its output."
            )
        if failed := next((each for each in (warming, tuned) if not is_as_recorded(each)), None):
            return _withdraw_all(tuning, failed)
        pairs.append((plain, tuned))

    if _withdraw_slower(tuning, pairs):
        return compare(program, first, tuning, say)
    return _gain(tuning, pairs)


def _withdraw_all(tuning: Tuning, failed: Run) -> str:
    may_round = not all(each.winners[0].is_exact for each in tuning.tuned)
    for each in tuning.tuned:
        each.withdraw("the program failed with the winners")
    for at, advice in enumerate(tuning.buffers):
        advice.folder.set_flag(advice.buffers, False)
        tuning.buffers[at] = replace(advice, applied="")
    ending = failed.ended or "ended with another status"
    way_out = " If it needs the same bits in its floats, search with --exact." if may_round else ""
    return f"With the winners, the program {ending}. So they were all withdrawn.{way_out}"


def _withdraw_slower(tuning: Tuning, pairs: list[tuple[Run, Run]]) -> bool:
    slower = [
        each
        for each in tuning.tuned
        if all(
            tuned.seconds_of(each.launches.kernel)
            > _SLOWER * plain.seconds_of(each.launches.kernel)
            for plain, tuned in pairs
        )
    ]
    for each in slower:
        each.withdraw("its winner was slower inside the program")
    return bool(slower)


def _gain(tuning: Tuning, pairs: list[tuple[Run, Run]]) -> Gain:
    def medians(seconds_of: Callable[[Run], float]) -> tuple[float, float]:
        plain, tuned = (
            statistics.median(map(seconds_of, runs)) for runs in zip(*pairs, strict=True)
        )
        return plain, tuned

    _, tuned = pairs[-1]
    lines = zip_longest(*(each.output.decode(errors="replace").splitlines() for each in pairs[-1]))
    swapped = {each.kernel for each in tuned.recording.kernels if each.swapped}
    return Gain(
        program=medians(lambda each: each.ended.seconds),
        kernels=medians(lambda each: each.recording.kernel_seconds),
        pairs=len(pairs),
        difference=next(((a or "", b or "") for a, b in lines if a != b), None),
        unused=sorted({each.launches.kernel for each in tuning.tuned} - swapped),
    )
