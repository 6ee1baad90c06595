"""The worker process: takes requests for a `Lab` from its parent, and answers them."""

import pickle
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from tuner.errors import CltuneError, MachineError
from tuner.system.processes import connect_to_parent

_HEARTBEAT_SECONDS = 0.05


def main() -> None:
    channel = connect_to_parent()
    last_word = time.monotonic()

    def say(kind: str, value: Any = None) -> None:
        nonlocal last_word
        channel.send((kind, value))
        last_word = time.monotonic()

    def heartbeat() -> None:
        if time.monotonic() - last_word > _HEARTBEAT_SECONDS:
            say("heartbeat")

    # Loading a driver can crash, so that comes second.
    from tuner.measure.lab import Lab
    from tuner.opencl.program import failing_as

    lab = Lab(heartbeat)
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
