"""Which flags? Replays each hot buffer's transfers with its kernels, under each strategy.

The layer applies one change itself, which is to add CL_MEM_ALLOC_HOST_PTR. Any other strategy
changes when the host may touch its array, so only the program's owner can take it.
"""

import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from tuner.errors import VariantError
from tuner.frontends.capture.recording import Buffers, Recording
from tuner.frontends.capture.spaces import RecordedKernel
from tuner.hardware.device import Device
from tuner.measure.evaluator import Evaluator
from tuner.measure.rounds import run_rounds
from tuner.measure.worker import TimeTransfers
from tuner.programs.replaying import Replayer
from tuner.programs.winners import Winner, WinnersFolder
from tuner.space import declarations
from tuner.space.plan import Plan
from tuner.trial import LEAST_ROUNDS, Timing, Trial, median_interval, slower

_USE_HOST_PTR, _ALLOC_HOST_PTR, _COPY_HOST_PTR = 8, 16, 32
# The strategy that a program has once the layer has added its flag.
_WITH_THE_FLAG = {"copy": "copy_alloc_host", "map": "alloc_host"}
# What a program must do to have each strategy.
CHANGES = {
    "copy": "make it with no host-pointer flag, and write and read it",
    "copy_alloc_host": "add CL_MEM_ALLOC_HOST_PTR, and write and read it",
    "map": "make it with no host-pointer flag, and map it",
    "alloc_host": "make it with CL_MEM_ALLOC_HOST_PTR, and map it",
    "use_host": "make it with CL_MEM_USE_HOST_PTR on a page-aligned array, and map it to read",
    "pinned": "write and read it through a second, mapped buffer with CL_MEM_ALLOC_HOST_PTR",
    "persistent": "make it with CL_MEM_USE_PERSISTENT_MEM_AMD, and map it",
    "svm_coarse": "make it with clSVMAlloc, and map it",
    "svm_fine": "make it with clSVMAlloc and CL_MEM_SVM_FINE_GRAIN_BUFFER",
    "svm_system": "pass the array itself with clSetKernelArgSVMPointer",
}

_MOST_BUFFERS = 4
# A buffer is hot if moving it takes this share of the tuned program's device time, and this long.
_LEAST_SHARE, _LEAST_SECONDS = 0.02, 0.001
# A change must save this share of that time.
_LEAST_SAVING = 0.01


@dataclass(frozen=True)
class Advice:
    buffers: Buffers
    # Such as "a of matmul".
    argument: str
    # The call that makes it, such as "main.c:41".
    place: str
    present: str
    # For each strategy, the ms that the buffer's transfers and its kernels would take in all.
    ms: Mapping[str, float]
    # The strategy that the layer applies, and a faster one that needs a change. Each may be "".
    applied: str
    advised: str

    def saving_ms(self, strategy: str) -> float:
        return self.ms[self.present] - self.ms[strategy]


def strategies_of(device: Device, wanted: str | Sequence[str] | None) -> list[str]:
    offered: declarations.Choices = {"memory": tuple(device.memory)}
    if wanted is not None:
        offered = declarations.narrow_choices(offered, {"memory": wanted})
    return [*map(str, offered["memory"])]


class Advisor:
    """`kernels` has those that can be replayed, each with its winner if it has one."""

    def __init__(
        self,
        recording: Recording,
        kernels: Mapping[RecordedKernel, Winner | None],
        replayer: Replayer,
        folder: WinnersFolder,
    ) -> None:
        self._recording, self._kernels = recording, kernels
        self._replayer, self._folder = replayer, folder
        # The program's time on the device, with the winners.
        self._seconds = recording.kernel_seconds + recording.moving_seconds
        for kernel, winner in kernels.items():
            if winner:
                self._seconds -= kernel.launches.seconds * (1 - 1 / winner.gain)

    def advise(self, strategies: Sequence[str], seconds: float) -> list[Advice]:
        hot = [*filter(self._is_hot, self._recording.buffers)][:_MOST_BUFFERS]
        found = []
        for buffers in hot:
            present = _present_strategy(buffers)
            names = dict.fromkeys([present, _WITH_THE_FLAG.get(present, present), *strategies])
            trials = self._replayed(buffers, [*names], seconds / len(hot))
            if present in trials:
                found.append(self._advice(buffers, trials))
                self._folder.set_flag(buffers, bool(found[-1].applied))
        return found

    def _users(self, buffers: Buffers) -> list[RecordedKernel]:
        return [kernel for kernel in self._kernels if _positions(kernel, buffers)]

    def _is_hot(self, buffers: Buffers) -> bool:
        if buffers.is_image or not (any(_whole_transfers(buffers)) and self._users(buffers)):
            return False
        return buffers.moving_seconds >= max(_LEAST_SHARE * self._seconds, _LEAST_SECONDS)

    def _timings(
        self, kernel: RecordedKernel, buffers: Buffers, strategies: Sequence[str], seconds: float
    ) -> dict[str, list[Timing]]:
        """Each timing is of one upload, one launch and one download."""
        is_new = 2 * buffers.count >= max(_whole_transfers(buffers))
        name, winner = kernel.buffer_names[_positions(kernel, buffers)[0]], self._kernels[kernel]
        space = kernel.to_check(kernel.sample, is_exact=True)
        with self._replayer.opened(space) as (evaluator, case):
            # This loads the data.
            evaluator.try_case(case)
            plan = winner.in_place_of(case.baseline) if winner else case.baseline
            one_round = partial(_one_round, evaluator, plan, name, is_new)
            return run_rounds(
                strategies, one_round, partial(_next_round, time.monotonic() + seconds)
            )

    def _replayed(
        self, buffers: Buffers, strategies: Sequence[str], seconds: float
    ) -> dict[str, Trial]:
        """By strategy, a trial whose phases are the sums over the whole program."""
        users = self._users(buffers)
        counts = [kernel.launches.count for kernel in users]
        timings = [self._timings(x, buffers, strategies, seconds / len(users)) for x in users]
        uploads, downloads = _whole_transfers(buffers)

        def total(of_each_user: Sequence[Timing]) -> Timing:
            pairs, first = zip(counts, of_each_user, strict=True), of_each_user[0]
            kernel_ms = sum(count * timing.kernel_ms for count, timing in pairs)
            return Timing(uploads * first.upload_ms, kernel_ms, downloads * first.download_ms)

        trials = {}
        for strategy in strategies:
            if all(strategy in each for each in timings):
                rounds = zip(*(each[strategy] for each in timings), strict=False)
                trials[strategy] = Trial.timed({}, "ok", [*map(total, rounds)])
        return trials

    def _advice(self, buffers: Buffers, measured: Mapping[str, Trial]) -> Advice:
        present, users = _present_strategy(buffers), self._users(buffers)
        trials = {name: _with_equal_kernels(x, measured[present]) for name, x in measured.items()}
        ms = {name: trial.ms() for name, trial in trials.items()}
        if users[0].launches.device == self._folder.device:
            # The program may move its data faster than the replay does, as from pinned memory.
            recorded_ms = trials[present].ms("kernel_ms") + buffers.moving_seconds * 1e3
            ms[present] = min(ms[present], recorded_ms)

        def pays(strategy: str, other: str) -> bool:
            if strategy not in trials:
                return False
            pairs = zip(trials[other].costs, trials[strategy].costs, strict=False)
            least_saving, _ = median_interval([theirs - ours for theirs, ours in pairs])
            is_large = ms[other] - ms[strategy] >= _LEAST_SAVING * self._seconds * 1e3
            return least_saving > 0 and is_large

        flagged = _WITH_THE_FLAG.get(present, "")
        applied = flagged if self._may_add_the_flag(buffers) and pays(flagged, present) else ""
        best = min(ms, key=ms.__getitem__)
        arguments = [
            f"{kernel.parameters[at].name} of {kernel.launches.kernel}"
            for kernel in users
            for at in _positions(kernel, buffers)
        ]
        return Advice(
            buffers=buffers,
            argument=", ".join([*dict.fromkeys(arguments)][:2]),
            place=_place(buffers),
            present=present,
            ms=ms,
            applied=applied,
            advised=best if pays(best, applied or present) else "",
        )

    def _may_add_the_flag(self, buffers: Buffers) -> bool:
        """In the host's memory, the buffer could slow down a kernel that was not replayed."""
        replayed = {kernel.launches for kernel in self._kernels}
        for launches in {*self._recording.kernels} - replayed:
            for sample in self._recording.samples(launches):
                if any(memory.key == buffers.key for memory in sample.memories.values()):
                    return False
        return not buffers.flags & _USE_HOST_PTR


def _positions(kernel: RecordedKernel, buffers: Buffers) -> list[int]:
    memories = kernel.sample.memories.items()
    return [at for at, each in memories if each.key == buffers.key and each.alias == at]


def _whole_transfers(buffers: Buffers) -> tuple[float, float]:
    """How many whole buffers went to the device, and how many came back."""

    def moved(*kinds: str) -> float:
        nbytes = sum(buffers.transfers[kind].nbytes for kind in kinds if kind in buffers.transfers)
        return nbytes * buffers.count / max(buffers.nbytes, 1)

    at_the_start = buffers.count if buffers.flags & (_COPY_HOST_PTR | _USE_HOST_PTR) else 0
    return at_the_start + moved("write", "map to write"), moved("read", "map to read")


def _present_strategy(buffers: Buffers) -> str:
    nbytes = {kind: each.nbytes for kind, each in buffers.transfers.items()}
    mapped = nbytes.get("map to read", 0) + nbytes.get("map to write", 0)
    copied = nbytes.get("read", 0) + nbytes.get("write", 0)
    if buffers.flags & _USE_HOST_PTR and copied <= mapped:
        return "use_host"
    plain = "map" if mapped > copied else "copy"
    return _WITH_THE_FLAG[plain] if buffers.flags & _ALLOC_HOST_PTR else plain


def _one_round(
    evaluator: Evaluator, plan: Plan, name: str, is_new: bool, strategy: str, _: object
) -> Timing | None:
    try:
        return evaluator.timed(TimeTransfers(plan, name, strategy, is_new))
    except VariantError:
        return None


def _next_round(deadline: float, samples: Mapping[str, Sequence[Timing]]) -> list[str]:
    rounds = max(map(len, samples.values()))
    is_late = rounds >= LEAST_ROUNDS and time.monotonic() > deadline
    return [] if is_late or rounds >= 3 * LEAST_ROUNDS else [*samples]


def _with_equal_kernels(trial: Trial, present: Trial) -> Trial:
    """The noise of long kernels would hide the transfers. So only a clear difference counts."""
    if slower(trial, present, "kernel_ms") or slower(present, trial, "kernel_ms"):
        return trial
    kernel_ms = present.ms("kernel_ms")
    return Trial.timed({}, "ok", [replace(each, kernel_ms=kernel_ms) for each in trial.samples])


def _place(buffers: Buffers) -> str:
    """The call's file and line, if the program has debug information. Otherwise its function."""
    program = Path(buffers.file)
    if "pyopencl" in program.parts:
        return "pyopencl"
    lines = ["??", "??"]
    if shutil.which("addr2line") and program.is_absolute() and program.is_file():
        command = ["addr2line", "-f", "-C", "-s", "-e", buffers.file, hex(buffers.address)]
        with suppress(subprocess.SubprocessError):
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", timeout=10
            )
            lines = [*done.stdout.splitlines(), *lines]
    function, line = lines[0], lines[1].partition(" ")[0]
    if line.rpartition(":")[2].isdecimal() and not line.startswith("??"):
        return line
    return program.name if function == "??" else f"{function} in {program.name}"
