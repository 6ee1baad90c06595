"""Which of a driver's functions may be called with vectors.

In PoCL 3.1, one huge value in a vector makes `sin` wrong in the other lanes. So each function must
pass a test first, whose result the cache keeps for that driver.
"""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from tuner.clc.signature import Signature
from tuner.hardware.device import Device
from tuner.rewriting.vector_values import Lanes
from tuner.space.plan import digest
from tuner.system import machine
from tuner.system.files import write_atomically

T = TypeVar("T")

# Raise it when the test changes, so that old verdicts do not count.
_TEST_VERSION = 1
# For each file of the cache, the numbers of lanes with which its function has passed.
_passed: dict[Path, Sequence[int]] = {}
_lock = threading.Lock()


def with_trusted_functions(
    device: Device | None, count: int, vectorise: Callable[[Lanes], T]
) -> tuple[T, dict[str, str]]:
    """What `vectorise` gives, and the code that this calls. A first run tells what to test."""
    lanes = Lanes(count, trusted=())
    result = vectorise(lanes)
    if device and (trusted := trusted_functions(device, lanes.wanted, count)):
        lanes = Lanes(count, trusted)
        result = vectorise(lanes)
    return result, lanes.functions


def trusted_functions(device: Device, wanted: Collection[Signature], lanes: int) -> set[Signature]:
    """Those that have passed, and the guarded forms that have passed in place of others."""
    passed = _that_passed(device, wanted, lanes)
    guarded = [each.guarded for each in wanted if each not in passed and each.guarded]
    return passed | _that_passed(device, guarded, lanes)


def _that_passed(device: Device, wanted: Collection[Signature], lanes: int) -> set[Signature]:
    """Tests those that have no verdict yet, if the device is on this machine."""
    folder = machine.cache_folder() / "vector_functions"
    files = {
        each: folder / f"{each.name}-{digest(device.model, each, _TEST_VERSION)}"
        for each in sorted(wanted)
    }
    with _lock:
        for path in {*files.values()} - _passed.keys():
            with suppress(OSError, ValueError):
                _passed[path] = [int(word) for word in path.read_text().split()]
        untested = {each: path for each, path in files.items() if path not in _passed}
        if untested and device.is_here:
            _test(device, untested)
    return {each for each, path in files.items() if lanes in _passed.get(path, ())}


def _test(device: Device, files: dict[Signature, Path]) -> None:
    # Imported here, because an export needs no OpenCL library.
    from tuner.measure.vector_functions import verdicts

    for path, verdict in zip(files.values(), verdicts(device, [*files]), strict=True):
        _passed[path] = verdict.lanes
        if verdict.is_final:
            with suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(" ".join(map(str, verdict.lanes)).encode(), path)
