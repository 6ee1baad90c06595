"""Decides which trials a search stores, and which stored ones it trusts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tuner.errors import CltuneError
from tuner.space.source import Source
from tuner.store.writer import SearchWriter
from tuner.text import counted, wall_clock_note
from tuner.trial import BY_WALL_CLOCK, MACHINE_FAULT, Trial, describe

_MOST_MACHINE_FAULTS = 3


class TrialLog:
    def __init__(self, source: Source, on_trial: Callable[[Trial], object] | None) -> None:
        self._source, self._on_trial = source, on_trial
        self._faults_in_a_row = self._distrusted = 0
        self._timer_fault = ""
        self.new: list[Trial] = []
        # A note for each trial that failed through a fault of the machine.
        self.unstored: list[str] = []

    def trusted(self, stored: list[Trial], timer_fault: str) -> list[Trial]:
        """Leaves out the trials that a bad timer's events timed. Release 0.1 stored such."""
        self._timer_fault = timer_fault
        kept = [t for t in stored if not (timer_fault and t.right) or t.message == BY_WALL_CLOCK]
        self._distrusted += len(stored) - len(kept)
        return kept

    def storing(
        self, trials: Iterable[Trial], writer: SearchWriter, tell: Callable[[Trial], None]
    ) -> Iterator[Trial]:
        """Yields each trial once it is stored. `tell` also gets those that are not."""
        for trial in trials:
            if trial.message.startswith(MACHINE_FAULT):
                self._skip(trial)
                tell(trial)
                continue
            self._faults_in_a_row = 0
            if trial.status == "compile_error":
                trial = replace(trial, message=self._source.with_source_line(trial.message))
            writer.add(trial)
            self.new.append(trial)
            tell(trial)
            yield trial
            if self._on_trial:
                self._on_trial(trial)

    def _skip(self, trial: Trial) -> None:
        """A trial that the machine spoiled is not stored, so the next run tries it again."""
        self._faults_in_a_row += 1
        if self._faults_in_a_row >= _MOST_MACHINE_FAULTS:
            raise CltuneError(f"{trial.message} Trials stored so far are kept.")
        self.unstored.append(f"Not stored: {describe(trial.config)}. {trial.message}")

    @property
    def notes(self) -> list[str]:
        notes = [wall_clock_note(self._timer_fault)] if self._timer_fault else []
        if self._distrusted:
            dropped = counted(self._distrusted, "stored trial")
            notes.append(f"Not resumed: {dropped} timed by events.")
        return [*notes, *self.unstored]
