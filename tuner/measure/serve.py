"""The worker process: takes requests for a `Lab` from its parent, and answers them."""

import pickle
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.errors import CltuneError, MachineError
from tuner.system.processes import connect_to_parent

_BEAT_SECONDS = 0.05


def main() -> None:
    channel = connect_to_parent()
    last_word = time.monotonic()

    def say(kind: str, value: Any = None) -> None:
        nonlocal last_word
        channel.send((kind, value))
        last_word = time.monotonic()

    def beat() -> None:
        if time.monotonic() - last_word > _BEAT_SECONDS:
            say("beat")

    # Loading a driver can crash, so that comes second.
    from tuner.measure.lab import Lab
    from tuner.opencl.failure import failing_as

    lab = Lab(beat)
    while True:
        request = channel.recv_bytes()
        last_word = time.monotonic()
        try:
            with failing_as("crash"):
                method, arguments = pickle.loads(request)
                say("value", getattr(lab, method)(*arguments))
        except CltuneError as error:
            say("error", error)
        except Exception as error:
            say("error", _no_verdict(error))


def _no_verdict(error: Exception) -> MachineError:
    """No kernel raises a Python exception."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    message = f"A worker raised {type(error).__name__}: {error} (in {place})."
    return MachineError("crash", message, tainted=True)


if __name__ == "__main__":
    # The channel ends with the parent.
    with suppress(EOFError):
        main()
