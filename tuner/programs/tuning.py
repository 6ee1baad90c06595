"""Tunes the hot kernels of a recording, and stores their winners for the layer.

For each kernel: replay it as written, search its variants, and check the best of them on the other
recorded launches.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from tuner.errors import CltuneError, RequestError
from tuner.frontends.capture.recording import Launches, Origin, Recording
from tuner.frontends.capture.signature import LeftAloneError
from tuner.frontends.capture.spaces import RecordedKernel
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
class TunedKernel:
    """What became of one tally of launches."""

    launches: Launches
    # Completes "It is left alone, because ...". It is "" if the kernel has a winner.
    reason: str = ""
    # Set once its replay has given the program's own outputs.
    kernel: RecordedKernel | None = None
    result: Result | None = None
    trial: Trial | None = None
    winners: list[Winner] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def withdraw(self, reason: str) -> None:
        for file in self.files:
            file.unlink(missing_ok=True)
        self.reason, self.trial, self.winners, self.files = reason, None, [], []


@dataclass
class Tuning:
    recording: Recording
    folder: Path
    devices: list[Device] = field(default_factory=list)
    kernels: list[TunedKernel] = field(default_factory=list)
    buffers: list[flags.Advice] = field(default_factory=list)
    was_interrupted: bool = False

    @property
    def tuned(self) -> list[TunedKernel]:
        return [each for each in self.kernels if each.winners]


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
    tuning = Tuning(recording, winners_folder(options.db))
    hot = [TunedKernel(each) for each in recording.kernels if is_hot(recording, each)]
    tuning.kernels = hot
    present = {driver_words(device): device for device in reversed(list_devices())}
    by_device: dict[Selector, list[TunedKernel]] = {}
    for each in hot:
        chosen = present.get(each.launches.device) if selector is None else selector
        by_device.setdefault(chosen, []).append(each)
    total = options.time or DEFAULT_SECONDS
    try:
        for chosen, own in by_device.items():
            with ExitStack() as stack:
                (group,) = stack.enter_context(device_groups([chosen], None))
                display = stack.enter_context(ProgressDisplay(options.progress, logs=False).shown())
                tuning.devices.append(group.device)
                seconds = total * _seconds_of(own) / _seconds_of(hot)
                _DeviceTuner(tuning, group, options, display).run(own, seconds, exact)
    except KeyboardInterrupt:
        tuning.was_interrupted = True
        for each in hot:
            if not (each.winners or each.reason):
                each.reason = "the search was interrupted"
    return tuning


def _seconds_of(kernels: Sequence[TunedKernel]) -> float:
    # A timer can give zeros.
    return sum(each.launches.seconds + 1e-9 for each in kernels)


class _DeviceTuner:
    def __init__(
        self, tuning: Tuning, group: DeviceGroup, options: Options, display: ProgressDisplay
    ) -> None:
        self._tuning, self._recording = tuning, tuning.recording
        self._group, self._options, self._display = group, options, display
        self._folder = WinnersFolder(tuning.folder, driver_words(group.device))
        self._replayer = Replayer(group, options)
        self._read: dict[Launches, RecordedKernel | LeftAloneError] = {}
        # The keys of the sources that did not give the outputs of their binaries.
        self._doubted: set[str] = set()

    def run(self, hot: Sequence[TunedKernel], seconds: float, exact: bool) -> None:
        deadline = time.monotonic() + seconds * (1 - _SHARE_OF_FLAGS)
        # With --trials alone, time sets no limit.
        is_timed = self._options.time is not None or self._options.trials is None
        waiting = self._readable(hot, seconds if is_timed else math.inf)
        rounds = any(kernel.writes_only_floats for _, kernel in waiting)
        exact = exact or (rounds and self._turns_floats_into_integers())
        if exact:
            self._folder.drop_rounding_winners(self._recording)
        for at, (outcome, kernel) in enumerate(waiting):
            rest = [each for each, _ in waiting[at:]]
            spare = max(deadline - time.monotonic() - _LEAST_SECONDS * len(rest), 0)
            own_seconds = _LEAST_SECONDS + spare * _seconds_of([outcome]) / _seconds_of(rest)
            try:
                if at and is_timed and time.monotonic() > deadline:
                    raise LeftAloneError(_NO_TIME)
                self._tune(outcome, kernel, own_seconds if is_timed else None, exact)
            except (LeftAloneError, RequestError) as error:
                outcome.reason = str(error).rstrip(".")
        replayed = {each.kernel: each.winners[:1] for each in hot if each.kernel}
        self._tuning.buffers += flags.advise(
            self._recording, replayed, self._replayer, self._folder, seconds * _SHARE_OF_FLAGS
        )

    def _kernel_of(self, launches: Launches) -> RecordedKernel:
        if launches not in self._read:
            try:
                self._read[launches] = RecordedKernel(self._recording, launches, self._group.device)
            except LeftAloneError as error:
                self._read[launches] = error
        if isinstance(found := self._read[launches], LeftAloneError):
            raise found
        return found

    def _readable(
        self, hot: Sequence[TunedKernel], seconds: float
    ) -> list[tuple[TunedKernel, RecordedKernel]]:
        """The hottest kernels that have a source and data. The others get their reason."""
        found: list[tuple[TunedKernel, RecordedKernel]] = []
        for outcome in hot:
            is_minor = outcome.launches.seconds < _MINOR_SHARE * self._recording.kernel_seconds
            needed = (len(found) + 1) * _LEAST_SECONDS * (2 if is_minor else 1)
            try:
                if found and needed > seconds:
                    raise LeftAloneError(_NO_TIME)
                kernel = self._kernel_of(outcome.launches)
                kernel.to_check(kernel.sample, is_exact=True)
                found.append((outcome, kernel))
            except LeftAloneError as error:
                outcome.reason = str(error)
        return found

    def _turns_floats_into_integers(self) -> bool:
        """If any kernel may do that, one float's rounding could change the program's result."""
        try:
            kernels = map(self._kernel_of, self._recording.kernels)
            return any(kernel.turns_floats_into_integers for kernel in kernels)
        except LeftAloneError:
            return True

    def _require_steady(self, kernel: RecordedKernel) -> bool:
        """As the replayer's. A binary counts for its source only while all its kernels pass."""
        launches, key = kernel.launches, kernel.launches.source_key
        is_recorded_here = launches.device == self._folder.device
        try:
            return self._replayer.require_steady(kernel, is_recorded_here)
        except LeftAloneError as error:
            if launches.origin != Origin.BINARY:
                raise
            self._doubted.add(key)
            raise LeftAloneError(
                f"{error}. Or the program's cached binary is out of date"
            ) from None
        finally:
            if is_recorded_here:
                self._folder.set_binaries(self._recording, key, key not in self._doubted)

    def _tune(
        self, outcome: TunedKernel, kernel: RecordedKernel, seconds: float | None, exact: bool
    ) -> None:
        clock = Clock()
        self._display.say(
            f"Tuning {kernel.name} at {'x'.join(map(str, kernel.sample.global_size))}"
        )
        overwrites = self._require_steady(kernel)
        outcome.kernel, is_exact = kernel, exact or not kernel.writes_only_floats
        space = kernel.to_search(is_exact, overwrites)

        options = replace(self._options, time=seconds, memory=None)
        task = options.task(space, space.size(), self._group.device)
        task = replace(task, setup=replace(task.setup, keeps_workers=True))
        try:
            result = outcome.result = Search(task, options, clock, _LEAST_TRIALS).run(
                self._group, self._display, space.name
            )
        except CltuneError as error:
            raise LeftAloneError(f"its search failed. {error}") from None

        tried = len(result.trials) + result.resumed - 1
        outcome.reason = f"no variant was right and clearly faster, of {tried} tried"
        for trial, winners in _candidates(kernel, task.problem, result, is_exact):
            if fault := self._replayer.error_of(winners[0]):
                outcome.reason = f"its fastest variants were wrong on another launch. {fault}"
                continue
            others = [each for each in winners[1:] if not self._replayer.error_of(each)]
            outcome.trial, outcome.winners, outcome.reason = trial, [winners[0], *others], ""
            break
        outcome.files = self._folder.replace(kernel, outcome.winners)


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
