"""Runs the whole program with and without its winners, and withdraws those that do not hold up."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from tuner.errors import CltuneError
from tuner.frontends.capture.recording import Launches, Recording
from tuner.programs.recorder import Ended, Program
from tuner.programs.tuning import Tuning
from tuner.trial import is_clearly_over_one

_MOST_PAIRS = 4
# More pairs of runs are made while they fit in this time.
_SECONDS = 10.0
# A run is stopped after this many times the recording's time, and this long for building winners.
_PATIENCE, _BUILDING_SECONDS = 3, 60
_MOST_OUTPUT_BYTES = 2**24
# A winner is withdrawn if its kernel took this many times as long in each pair of runs.
_SLOWER = 1.05


class NotComparedError(CltuneError):
    """The message says why the program's gain is not known."""


@dataclass(frozen=True)
class _Run:
    recording: Recording
    ended: Ended
    output: bytes

    def seconds_of(self, kernel: Launches) -> float:
        # Without the winners' folder, the layer does not know the source of a binary.
        return sum(each.seconds for each in self.recording.kernels if each.kernel == kernel.kernel)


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
    # Which of "program" and "kernels" did not gain clearly in the pairs.
    within_noise: list[str]


class Comparison:
    """`first` is how the recorded run ended."""

    def __init__(self, program: Program, first: Ended, tuning: Tuning) -> None:
        self._program, self._first, self._tuning = program, first, tuning

    def gain(self, say: Callable[[str], None]) -> Gain | None:
        """None if the program has no winner."""
        if not (self._tuning.tuned or any(each.applied for each in self._tuning.buffers)):
            return None
        if not self._first.by_itself:
            raise NotComparedError(
                "The program did not end by itself, so it was not run again with the winners."
            )
        say(f"Running {self._program.name} with the fastest kernels that were found, and without")
        self._require_the_same_results()
        started = time.monotonic()
        pairs = [self._pair()]
        while len(pairs) < _MOST_PAIRS and time.monotonic() < started + _SECONDS:
            pairs.append(self._pair())
        return self.gain(say) if self._withdraw_slower(pairs) else self._medians(pairs)

    def _run(self, has_winners: bool, hashes_reads: bool = False) -> _Run:
        limit = _PATIENCE * self._first.seconds + _BUILDING_SECONDS
        winners = self._tuning.folder if has_winners else None
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            recording, ended = self._program.record(
                Path(folder), limit, output, winners=winners, hashes_reads=hashes_reads
            )
            if ended.was_interrupted:
                raise KeyboardInterrupt
            output.seek(0)
            return _Run(recording, ended, output.read(_MOST_OUTPUT_BYTES))

    def _ends_as_recorded(self, run: _Run) -> bool:
        return run.ended.status == self._first.status and bool(run.recording.kernels)

    def _plain_run(self, hashes_reads: bool = False) -> _Run:
        run = self._run(has_winners=False, hashes_reads=hashes_reads)
        if not self._ends_as_recorded(run):
            raise NotComparedError(
                f"Run again as it is, the program {run.ended or 'launched no kernel'}, so the "
                "winners were not tried in it. It may need its input again, or refuse to replace "
                "its output."
            )
        return run

    def _require_the_same_results(self) -> None:
        """This run also builds the winners, so its time does not count."""
        tuned = self._run(has_winners=True, hashes_reads=True)
        expected = self._tuning.recording.read_hash
        has_other_data = tuned.recording.read_hash != expected and not self._may_round
        if self._ends_as_recorded(tuned) and not has_other_data:
            return
        # The program may end or compute differently in each run.
        plain = self._plain_run(hashes_reads=True)
        self._require_the_same_end(tuned)
        if plain.recording.read_hash == expected:
            raise self._all_withdrawn("read other data from the device")

    def _pair(self) -> tuple[_Run, _Run]:
        tuned = self._run(has_winners=True)
        # The original runs last, so the files that the program leaves behind are its own.
        plain = self._plain_run()
        self._require_the_same_end(tuned)
        return plain, tuned

    def _require_the_same_end(self, tuned: _Run) -> None:
        if not self._ends_as_recorded(tuned):
            raise self._all_withdrawn(str(tuned.ended) or "ended with another status")

    @property
    def _may_round(self) -> bool:
        """Winners of earlier searches run too."""
        tuning = self._tuning
        return any(folder.rounding_winners(tuning.recording) for folder in tuning.device_folders)

    def _all_withdrawn(self, what_happened: str) -> NotComparedError:
        tuning = self._tuning
        message = f"With the winners, the program {what_happened}. So they were all withdrawn."
        if self._may_round:
            message += " If it needs the same bits in its floats, search with --exact."
        for outcome in tuning.tuned:
            tuning.withdraw(outcome, "the program failed with the winners")
        for folder in tuning.device_folders:
            for launches in tuning.recording.kernels:
                folder.drop(launches)
            for buffers in tuning.recording.buffers:
                folder.set_flag(buffers, False)
        tuning.buffers = [replace(each, applied="") for each in tuning.buffers]
        return NotComparedError(message)

    def _withdraw_slower(self, pairs: Sequence[tuple[_Run, _Run]]) -> bool:
        def is_slower(kernel: Launches) -> bool:
            times = ((plain.seconds_of(kernel), tuned.seconds_of(kernel)) for plain, tuned in pairs)
            return all(after > _SLOWER * before for before, after in times)

        slower = [each for each in self._tuning.tuned if is_slower(each.launches)]
        for each in slower:
            self._tuning.withdraw(each, "its winner was slower inside the program")
        return bool(slower)

    def _medians(self, pairs: Sequence[tuple[_Run, _Run]]) -> Gain:
        def of_both(seconds_of: Callable[[_Run], float]) -> tuple[float, float]:
            before = statistics.median(seconds_of(plain) for plain, _ in pairs)
            return before, statistics.median(seconds_of(tuned) for _, tuned in pairs)

        def is_clear(seconds_of: Callable[[_Run], float]) -> bool:
            ratios = [seconds_of(plain) / (seconds_of(tuned) or math.inf) for plain, tuned in pairs]
            return is_clearly_over_one(ratios)

        figures: dict[str, Callable[[_Run], float]] = {
            "program": lambda run: run.ended.seconds,
            "kernels": lambda run: run.recording.kernel_seconds,
        }
        texts = [each.output.decode(errors="replace").splitlines() for each in pairs[-1]]
        lines = zip_longest(*texts, fillvalue="")
        swapped = {each.kernel for each in pairs[-1][1].recording.kernels if each.swapped}
        return Gain(
            program=of_both(figures["program"]),
            kernels=of_both(figures["kernels"]),
            pairs=len(pairs),
            difference=next(((plain, tuned) for plain, tuned in lines if plain != tuned), None),
            unused=sorted({each.launches.kernel for each in self._tuning.tuned} - swapped),
            within_noise=[name for name, figure in figures.items() if not is_clear(figure)],
        )
