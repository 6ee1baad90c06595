"""Tunes the hot kernels of a recording, and stores their winners for the layer.

For each kernel: replay it as written, search its variants, and check the best of them on the other
recorded launches.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.errors import CltuneError, RequestError
from tuner.frontends.capture.recording import Launches, Origin, Recording
from tuner.frontends.capture.signature import LeftAloneError
from tuner.frontends.capture.spaces import RecordedKernel, turns_floats_into_integers
from tuner.hardware.device import Device, Selector
from tuner.measure.setup import DEFAULT_TIMEOUT, Clock
from tuner.opencl.discovery import driver_words, list_devices
from tuner.programs import flags
from tuner.programs.layer import winners_folder
from tuner.programs.recorder import DEFAULT_SECONDS, is_hot
from tuner.programs.replaying import Replayer
from tuner.programs.winners import Winner, WinnersFolder
from tuner.space.argument_types import checked
from tuner.space.problem import Problem
from tuner.store.location import PathLike
from tuner.trial import Trial, beats
from tuner.tuning.device_group import DeviceGroup, device_groups
from tuner.tuning.options import Options
from tuner.tuning.progress import ProgressDisplay
from tuner.tuning.result import Result
from tuner.tuning.search import Search

# A search needs about this long for its first few variants. The rest goes by the kernels' shares.
_LEAST_SECONDS, _LEAST_TRIALS = 6.0, 4
_SHARE_OF_FLAGS = 0.05
# Kernels with a smaller share are tuned only while half of the time is left for the hotter ones.
_MINOR_SHARE = 0.02
# A smaller gain is not worth a second build at each start of the program.
_LEAST_GAIN = 1.05
_NO_TIME = "the time went to hotter kernels. Raise --time"


@dataclass
class Outcome:
    """What became of one kernel at one size."""

    launches: Launches
    folder: WinnersFolder | None = None
    # Completes "It is left alone, because ...". It is "" if the kernel has a winner.
    reason: str = ""
    # Set once its replay has given the program's own outputs.
    kernel: RecordedKernel | None = None
    result: Result | None = None
    trial: Trial | None = None
    # The fastest one, and if that has constants, perhaps one without them.
    winners: list[Winner] = field(default_factory=list)


@dataclass
class Tuning:
    recording: Recording
    folder: Path
    outcomes: list[Outcome]
    devices: list[Device] = field(default_factory=list)
    buffers: list[flags.Advice] = field(default_factory=list)
    was_interrupted: bool = False

    @property
    def tuned(self) -> list[Outcome]:
        return [each for each in self.outcomes if each.winners]

    @property
    def device_folders(self) -> set[WinnersFolder]:
        return {each.folder for each in self.outcomes if each.folder}

    def alike(self, outcome: Outcome) -> list[Outcome]:
        """Those of the same kernel on the same device, at all sizes."""
        return [
            each
            for each in self.outcomes
            if each.folder is outcome.folder and each.launches.code == outcome.launches.code
        ]

    def withdraw(self, outcome: Outcome, reason: str) -> None:
        """A winner serves many sizes. So the kernel loses all, also those of earlier searches."""
        if outcome.folder:
            outcome.folder.drop(outcome.launches)
        for each in self.alike(outcome):
            if each is outcome or each.winners or not each.reason:
                each.reason, each.trial, each.winners = reason, None, []


@checked()
def checked_options(
    *,
    trials: int | None = None,
    time: float | None = None,
    memory: str | None = None,
    sampler: str = "model",
    timeout: float = DEFAULT_TIMEOUT,
    seed: int | None = None,
    fresh: bool = False,
    db: PathLike = None,
) -> Options:
    """`time` is for the whole program, and `trials` for each kernel."""
    return Options(**locals(), objective="kernel", progress=True)


def tune(recording: Recording, selector: Selector, options: Options, exact: bool) -> Tuning:
    """Without a `selector`, each kernel is tuned on the device that it ran on, if that is here."""
    hot = [Outcome(each) for each in recording.kernels if is_hot(recording, each)]
    tuning = Tuning(recording, winners_folder(options.db), hot)
    present = {driver_words(device): device for device in reversed(list_devices())}
    by_device: dict[Selector, list[Outcome]] = {}
    for each in hot:
        chosen = present.get(each.launches.device) if selector is None else selector
        by_device.setdefault(chosen, []).append(each)
    try:
        for chosen, own in by_device.items():
            seconds = (options.time or DEFAULT_SECONDS) * _seconds_of(own) / _seconds_of(hot)
            with (
                device_groups([chosen], None) as (group,),
                ProgressDisplay(options.progress).shown() as display,
            ):
                tuning.devices.append(group.device)
                _DeviceTuner(tuning, group, options, display).run(own, seconds, exact)
    except KeyboardInterrupt:
        tuning.was_interrupted = True
        for each in hot:
            if not (each.winners or each.reason):
                each.reason = "the search was interrupted"
    return tuning


def _seconds_of(outcomes: Sequence[Outcome]) -> float:
    # A timer can give zeros.
    return sum(each.launches.seconds + 1e-9 for each in outcomes)


@contextmanager
def _noting_the_reason(outcome: Outcome) -> Iterator[None]:
    """An error about one kernel leaves that kernel alone, and the others are still tuned."""
    try:
        yield
    except (LeftAloneError, RequestError) as error:
        outcome.reason = str(error).rstrip(".")


class _DeviceTuner:
    def __init__(
        self, tuning: Tuning, group: DeviceGroup, options: Options, display: ProgressDisplay
    ) -> None:
        self._tuning, self._recording = tuning, tuning.recording
        self._group, self._options, self._display = group, options, display
        self._folder = WinnersFolder(tuning.folder, driver_words(group.device))
        self._replayer = Replayer(group, options)
        self._strategies = flags.strategies_of(group.device, options.memory)
        # With --trials alone, time sets no limit.
        self._is_timed = options.time is not None or options.trials is None
        # The keys of the sources that did not give the outputs of their binaries.
        self._doubted: set[str] = set()

    def run(self, hot: Sequence[Outcome], seconds: float, exact: bool) -> None:
        deadline = time.monotonic() + seconds * (1 - _SHARE_OF_FLAGS)
        for outcome in hot:
            outcome.folder = self._folder
        waiting = self._replayable(hot, seconds if self._is_timed else math.inf)
        may_round = any(kernel.writes_only_floats for _, kernel in waiting)
        if exact or (may_round and turns_floats_into_integers(self._recording, self._group.device)):
            self._folder.demand_same_bits(self._recording)

        for at, (outcome, kernel) in enumerate(waiting):
            rest = [each for each, _ in waiting[at:]]
            spare = max(deadline - time.monotonic() - _LEAST_SECONDS * len(rest), 0)
            own_seconds = _LEAST_SECONDS + spare * _seconds_of([outcome]) / _seconds_of(rest)
            if at and self._is_timed and time.monotonic() > deadline:
                outcome.reason = outcome.reason or _NO_TIME
            if outcome.reason:
                continue
            clock, size = Clock(), "x".join(map(str, kernel.sample.global_size))
            self._display.say(f"Tuning {kernel.name} at {size}")
            # A race at one size rules out all sizes. So replay them all before the first search.
            for other, other_kernel in waiting[at:]:
                if other.launches.code == outcome.launches.code:
                    self._replay(other, other_kernel)
            if not outcome.reason:
                with _noting_the_reason(outcome):
                    self._tune(outcome, kernel, own_seconds if self._is_timed else None, clock)

        replayed = {x.kernel: next(iter(x.winners), None) for x in hot if x.kernel}
        advisor = flags.Advisor(self._recording, replayed, self._replayer, self._folder)
        self._tuning.buffers += advisor.advise(self._strategies, seconds * _SHARE_OF_FLAGS)

    def _kernel_of(self, outcome: Outcome) -> RecordedKernel:
        return RecordedKernel(self._recording, outcome.launches, self._group.device)

    def _replayable(
        self, hot: Sequence[Outcome], seconds: float
    ) -> list[tuple[Outcome, RecordedKernel]]:
        """The hottest kernels that have a source and data. The others get their reason."""
        found: list[tuple[Outcome, RecordedKernel]] = []
        for outcome in hot:
            is_minor = outcome.launches.seconds < _MINOR_SHARE * self._recording.kernel_seconds
            needed = (len(found) + 1) * _LEAST_SECONDS * (2 if is_minor else 1)
            try:
                if found and needed > seconds:
                    raise LeftAloneError(_NO_TIME)
                found.append((outcome, self._kernel_of(outcome)))
            except LeftAloneError as error:
                outcome.reason = str(error)
        return found

    def _replay(self, outcome: Outcome, kernel: RecordedKernel) -> None:
        if outcome.kernel or outcome.reason:
            return
        with _noting_the_reason(outcome):
            if fault := self._why_unsteady(kernel):
                self._tuning.withdraw(outcome, fault)
            else:
                outcome.kernel = kernel

    def _why_unsteady(self, kernel: RecordedKernel) -> str:
        """Replays the kernel. That also shows whether a cached binary stands for its source."""
        launches, key = kernel.launches, kernel.launches.source_key
        is_recorded_here = launches.device == self._folder.device
        fault = self._replayer.why_unsteady(kernel, is_recorded_here)
        if fault and launches.origin == Origin.BINARY:
            self._doubted.add(key)
            fault += ". Or the program's cached binary is out of date"
        if is_recorded_here:
            self._folder.set_binaries(self._recording, key, key not in self._doubted)
        return fault

    def _tune(
        self, outcome: Outcome, kernel: RecordedKernel, seconds: float | None, clock: Clock
    ) -> None:
        is_exact = self._folder.demands_same_bits(kernel) or not kernel.writes_only_floats
        space = kernel.to_search(is_exact, self._replayer.fills_its_outputs(kernel))
        options = replace(self._options, time=seconds, memory=None)
        task = options.task(space, space.size(), self._group.device)
        task = replace(task, setup=replace(task.setup, keeps_workers=True))
        search = Search(task, options, clock, _LEAST_TRIALS)
        try:
            result = outcome.result = search.run(self._group, self._display, space.name)
        except CltuneError as error:
            raise LeftAloneError(f"its search failed. {error}") from None

        tried = len(result.trials) + result.resumed - 1
        reason = f"no variant was right and clearly faster, of {tried} tried"
        other_sizes = [*self._at_other_sizes(outcome)]
        for trial, (fastest, *others) in _candidates(kernel, task.problem, result, is_exact):
            if fault := self._replayer.why_wrong(fastest, other_sizes):
                reason = f"its fastest variants were wrong on another launch. {fault}"
                continue
            right = [each for each in others if not self._replayer.why_wrong(each, other_sizes)]
            outcome.trial, outcome.winners, reason = trial, [fastest, *right], ""
            break
        outcome.reason = reason
        self._folder.replace(kernel, outcome.winners)

    def _at_other_sizes(self, outcome: Outcome) -> Iterator[RecordedKernel]:
        """The outcome's winner may get their launches too, unless they have one of their own."""
        for other in self._tuning.alike(outcome):
            if other is not outcome and not other.winners:
                with suppress(LeftAloneError):
                    yield other.kernel or self._kernel_of(other)


def _candidates(
    kernel: RecordedKernel, problem: Problem, result: Result, is_exact: bool
) -> Iterator[tuple[Trial, list[Winner]]]:
    """The finalists that gain, the best first. One with constants comes with one without them."""
    baseline, rewriter = result.baseline, problem.space.rewriter
    assert rewriter
    others = sorted((x for x in result.finalists if x.config != result.best.config), key=Trial.ms)
    for trial in [result.best, *others]:
        gain = baseline.ms() / trial.ms()
        if not (baseline.right and trial.right and beats(trial, baseline) and gain >= _LEAST_GAIN):
            continue
        winners = [Winner.of(kernel, problem, trial.config, is_exact, gain)]
        general = dict(rewriter.without_each(trial.config)).get("constant_sizes")
        worth = result.worth.get("constant_sizes") if trial is result.best else None
        if general and worth and gain / worth >= _LEAST_GAIN:
            winners.append(Winner.of(kernel, problem, general, is_exact, gain / worth))
        yield trial, winners
