"""Runs a program under the layer, and records it."""

import math
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from tuner.errors import CltuneError, RequestError
from tuner.frontends.capture import recording as files
from tuner.frontends.capture.recording import Launches, Origin, Recording
from tuner.programs import layer
from tuner.system import cache
from tuner.system.processes import end_with_children
from tuner.text import printable

DEFAULT_SECONDS = 120.0
DEFAULT_DISK_GIB = 4.0
# A kernel with a smaller share of the kernels' time is not tuned. Even this share can be a tenth of
# what is left, once the hottest kernel has its winner.
LEAST_SHARE = 0.001

# The cache keeps the newest recordings, and any that a search may still be using.
_RECORDINGS_KEPT, _RECENT_SECONDS = 3, 3600
_INTERPRETERS = ("python", "sh", "bash")


@dataclass(frozen=True)
class Ended:
    seconds: float
    # None if cltune stopped the program. A signal's number is negative.
    status: int | None
    was_interrupted: bool = False

    @property
    def by_itself(self) -> bool:
        return self.status is not None and self.status >= 0

    def __str__(self) -> str:
        """Completes "The program ...". It is "" after an ordinary end."""
        if self.was_interrupted:
            return "was stopped with Ctrl-C"
        if self.status is None:
            return "was still running, and was stopped. For a longer recording, raise --time"
        if self.status < 0:
            return f"crashed or was killed ({signal.strsignal(-self.status)})"
        return f"ended with the status {self.status}" if self.status else ""


class Program:
    """A command that can be run several times."""

    def __init__(self, command: Sequence[str]) -> None:
        layer.require_a_program(command)
        self.command = command
        self._input_start: int | None = None
        # A file can be read again. A pipe or a terminal serves only the first run.
        with suppress(OSError):
            self._input_start = None if os.isatty(0) else os.lseek(0, 0, os.SEEK_CUR)
        self._has_run = False

    @property
    def name(self) -> str:
        """For an interpreter, its script's name."""
        first, *others = self.command
        scripts = (word for word in others if os.path.isfile(word))  # noqa: PTH113
        if Path(first).name.rstrip("0123456789.") in _INTERPRETERS:
            first = next(scripts, first)
        return printable(Path(first).name)

    def run(
        self, environment: Mapping[str, str], seconds: float, output: IO[bytes] | int | None
    ) -> Ended:
        """Stops it after so many seconds, or at Ctrl-C. Only the first run shows its errors."""
        is_first, self._has_run = not self._has_run, True
        if self._input_start is not None:
            os.lseek(0, self._input_start, os.SEEK_SET)
        has_input = is_first or self._input_start is not None
        started = time.monotonic()
        try:
            process = subprocess.Popen(
                self.command,
                env=environment,
                stdin=None if has_input else subprocess.DEVNULL,
                stdout=output,
                stderr=None if is_first else subprocess.DEVNULL,
            )
        except OSError as error:
            raise layer.CannotStartError(self.command[0], error) from None
        try:
            status = _wait(process, seconds)
            return Ended(time.monotonic() - started, status)
        except KeyboardInterrupt:
            return Ended(time.monotonic() - started, None, was_interrupted=True)
        finally:
            end_with_children(process)

    def record(
        self,
        folder: Path,
        seconds: float,
        output: IO[bytes] | int | None,
        most_bytes: int = 0,
        winners: Path | None = None,
        refuses_binaries: bool = False,
        hashes_reads: bool = False,
    ) -> tuple[Recording, Ended]:
        """With `most_bytes` of 0, the layer only counts and times. `folder` must be empty."""
        environment = layer.environment(winners, folder)
        files.prepare(folder, most_bytes, refuses_binaries, hashes_reads)
        files.write_summary(folder, self.name, 0, "was running when cltune was killed")
        ended = self.run(environment, seconds, output)
        files.write_summary(folder, self.name, ended.seconds, str(ended))
        return Recording(folder), ended


def _wait(process: "subprocess.Popen[bytes]", seconds: float) -> int | None:
    """`Popen.wait` with a timeout polls, which would add up to 50 ms to the program's time."""
    has_ended = threading.Event()

    def wait() -> None:
        process.wait()
        has_ended.set()

    threading.Thread(target=wait, daemon=True).start()
    return process.returncode if has_ended.wait(seconds) else None


def capture(
    program: Program,
    out: str | None,
    seconds: float,
    disk_gib: float,
    output: int | None,
    say: Callable[[str], None],
) -> tuple[Recording, Ended]:
    """Records into `out`, or else into the cache. The program prints to `output`."""
    if not (0 < seconds < threading.TIMEOUT_MAX and 0 < disk_gib < math.inf):
        raise RequestError("--time and --disk must be numbers above 0.")
    layer.built_layer()
    target = Path(out).expanduser() if out else _place_in_the_cache(program.name)
    _require_replaceable(target)
    with _private_folder(target) as folder:
        # The program itself may need the disk too, so half of the free space stays free.
        most_bytes = int(min(disk_gib * 2**30, shutil.disk_usage(folder).free / 2)) + 1
        recording, ended = program.record(folder, seconds, output, most_bytes, hashes_reads=True)
        _require_launches(recording)
        if _has_unknown_binaries(recording):
            say(f"{program.name} loads binaries. Running it again, to get at their source.")
            _add_sources(program, folder, ended, seconds if ended.by_itself else ended.seconds)
        for launches in recording.kernels:
            if not is_hot(recording, launches):
                recording.drop_samples(launches)
        _require_replaceable(target)
        shutil.rmtree(target, ignore_errors=True)
        folder.rename(target)
    return Recording(target), ended


def is_hot(recording: Recording, launches: Launches) -> bool:
    return launches.seconds >= LEAST_SHARE * recording.kernel_seconds


def _add_sources(program: Program, folder: Path, first: Ended, seconds: float) -> None:
    """Refuses the program its binaries, and notes the sources that it builds in their place.

    The data stays that of the binaries. So a replay shows whether a source really stands for one.
    """
    with tempfile.TemporaryDirectory() as other:
        _, ended = program.record(Path(other), seconds, subprocess.DEVNULL, refuses_binaries=True)
        for part in ("sources", "binaries"):
            shutil.copytree(Path(other, part), folder / part, dirs_exist_ok=True)
    if first.by_itself and ended.status != first.status:
        # The run that failed may have left the program's output files empty.
        program.run(layer.users_environment(), seconds, subprocess.DEVNULL)


def _has_unknown_binaries(recording: Recording) -> bool:
    hot = (each for each in recording.kernels if is_hot(recording, each))
    return any(each.origin == Origin.BINARY and not each.source_key for each in hot)


def _require_launches(recording: Recording) -> None:
    if recording.kernels:
        return
    ending = f" It {recording.ending}." if recording.ending else ""
    if recording.processes:
        raise CltuneError(
            f"{recording.program} started OpenCL, but launched no kernel.{ending} "
            "Check its arguments, and that it finds a device."
        )
    raise CltuneError(
        f"{recording.program} made no OpenCL call that cltune could see.{ending} Many programs "
        "use OpenCL only with an option. If this one does use it, it must run on this machine, "
        "keep its environment, and use a loader that knows layers (ocl-icd 2.3 or later, or "
        "Khronos's) or that of NVIDIA's CUDA toolkit."
    )


def _require_replaceable(folder: Path) -> None:
    """Only an empty folder or a recording may be replaced."""
    if not os.path.lexists(folder):
        return
    if folder.is_dir() and not folder.is_symlink() and folder.resolve() != Path.cwd():
        names = {each.name for each in folder.iterdir()}
        if not names or (files.is_recording(folder) and names <= {*files.PARTS}):
            return
    raise RequestError(f"{folder} exists, and holds more than a recording. Name a new folder.")


@contextmanager
def _private_folder(beside: Path) -> Iterator[Path]:
    """A recording has the program's data, so only its owner may read it."""
    try:
        beside.absolute().parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=f".{beside.name}-", dir=beside.absolute().parent)
    except OSError as error:
        raise RequestError(
            f"Cannot write {beside}: {error.strerror}. Name another folder."
        ) from None
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _place_in_the_cache(name: str) -> Path:
    """Removes old recordings there. Another search or an export may still need a recent one."""
    parent = cache.path_of("recordings")
    with suppress(OSError):
        changed = {folder: folder.stat().st_mtime for folder in parent.iterdir()}
        for folder in sorted(changed, key=changed.__getitem__)[:-_RECORDINGS_KEPT]:
            if time.time() > changed[folder] + _RECENT_SECONDS:
                shutil.rmtree(folder)
    return parent / f"{name}-{uuid.uuid4().hex[:6]}"
