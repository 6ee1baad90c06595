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
    folder: WinnersFolder

    def saving_ms(self, strategy: str) -> float:
        return self.ms[self.present] - self.ms[strategy]


def advise(
    recording: Recording,
    kernels: Mapping[RecordedKernel, Sequence[Winner]],
    replayer: Replayer,
    folder: WinnersFolder,
    seconds: float,
) -> list[Advice]:
    """`kernels` has those that can be replayed, each with its winner or with none."""
    saved = sum(k.launches.seconds * (1 - 1 / x.gain) for k, own in kernels.items() for x in own)
    total = recording.kernel_seconds - saved + recording.moving_seconds
    hot = [
        each
        for each in recording.buffers
        if each.moving_seconds >= max(_LEAST_SHARE * total, _LEAST_SECONDS)
        and any(_whole_transfers(each))
        and any(_positions(kernel, each) for kernel in kernels)
        and not each.is_image
    ][:_MOST_BUFFERS]
    found, least_ms = [], _LEAST_SAVING * total * 1e3
    for buffers in hot:
        strategies = _strategies(replayer, _present_strategy(buffers))
        users = {kernel: own for kernel, own in kernels.items() if _positions(kernel, buffers)}
        trials = _replayed(buffers, users, strategies, replayer, seconds / len(hot))
        if _present_strategy(buffers) in trials:
            found.append(_advice(recording, buffers, [*users], trials, folder, least_ms))
            folder.set_flag(buffers, bool(found[-1].applied))
    return found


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


def _strategies(replayer: Replayer, present: str) -> list[str]:
    offered: declarations.Choices = {"memory": tuple(replayer.device.memory)}
    if replayer.options.memory is not None:
        offered = declarations.narrow_choices(offered, {"memory": replayer.options.memory})
    names = [present, _WITH_THE_FLAG.get(present, present), *map(str, offered["memory"])]
    return [*dict.fromkeys(names)]


def _replayed(
    buffers: Buffers,
    users: Mapping[RecordedKernel, Sequence[Winner]],
    strategies: Sequence[str],
    replayer: Replayer,
    seconds: float,
) -> dict[str, Trial]:
    """By strategy, a trial whose phases are the sums over the whole program."""
    uploads, downloads = _whole_transfers(buffers)
    is_new = 2 * buffers.count >= max(uploads, downloads)
    timings = {}
    for kernel, winners in users.items():
        with replayer.opened(kernel.to_check(kernel.sample, is_exact=True)) as (evaluator, case):
            evaluator.try_case(case)
            plan = winners[0].in_place_of(case.baseline) if winners else case.baseline
            name = kernel.buffer_names[_positions(kernel, buffers)[0]]
            timings[kernel] = run_rounds(
                strategies,
                partial(_one_round, evaluator, plan, name, is_new),
                partial(_next_round, time.monotonic() + seconds / len(users)),
            )
    trials = {}
    for strategy in strategies:
        totals = []
        for one_round in zip(*(own.get(strategy, []) for own in timings.values()), strict=False):
            kernel_ms = sum(
                timing.kernel_ms * kernel.launches.count
                for kernel, timing in zip(users, one_round, strict=True)
            )
            first = one_round[0]
            totals.append(
                Timing(uploads * first.upload_ms, kernel_ms, downloads * first.download_ms)
            )
        if totals:
            trials[strategy] = Trial.timed({}, "ok", totals)
    return trials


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


def _advice(
    recording: Recording,
    buffers: Buffers,
    users: Sequence[RecordedKernel],
    measured: Mapping[str, Trial],
    folder: WinnersFolder,
    least_ms: float,
) -> Advice:
    present = _present_strategy(buffers)
    trials = {name: _with_equal_kernels(x, measured[present]) for name, x in measured.items()}
    ms = {name: trial.ms() for name, trial in trials.items()}
    if users[0].launches.device == folder.device:
        # The program may move its data faster than the replay does, as from pinned memory.
        recorded_ms = trials[present].ms("kernel_ms") + buffers.moving_seconds * 1e3
        ms[present] = min(ms[present], recorded_ms)

    def pays(strategy: str, other: str) -> bool:
        if strategy not in trials:
            return False
        pairs = zip(trials[other].costs, trials[strategy].costs, strict=False)
        least_saving, _ = median_interval([theirs - ours for theirs, ours in pairs])
        return least_saving > 0 and ms[other] - ms[strategy] >= least_ms

    flagged = _WITH_THE_FLAG.get(present, "")
    may_flag = not buffers.flags & _USE_HOST_PTR and _are_all_users(recording, buffers, users)
    applied = flagged if may_flag and pays(flagged, present) else ""
    best = min(ms, key=ms.__getitem__)
    names = {
        k.parameters[at].name: k.launches.kernel
        for k in reversed(users)
        for at in _positions(k, buffers)
    }
    return Advice(
        buffers=buffers,
        argument=", ".join(f"{name} of {kernel}" for name, kernel in [*names.items()][::-1][:2]),
        place=_place(buffers),
        present=present,
        ms=ms,
        applied=applied,
        advised=best if pays(best, applied or present) else "",
        folder=folder,
    )


def _are_all_users(recording: Recording, buffers: Buffers, users: Sequence[RecordedKernel]) -> bool:
    """In the host's memory, the buffer could slow down a kernel that was not replayed."""
    replayed = {kernel.launches for kernel in users}
    samples = (
        x for each in recording.kernels if each not in replayed for x in recording.samples(each)
    )
    return all(each.key != buffers.key for sample in samples for each in sample.memories.values())


def _place(buffers: Buffers) -> str:
    """The call's file and line, if the program has debug information. Otherwise its function."""
    program = Path(buffers.file)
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
