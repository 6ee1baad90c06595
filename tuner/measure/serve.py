"""The worker process: takes requests for a `Lab` from its parent, and answers them."""

import time
from contextlib import suppress
from typing import Any

from tuner.errors import CltuneError
from tuner.system.processes import connect_to_parent

_BEAT_SECONDS = 0.05


def main() -> None:
    channel = connect_to_parent()

    # Loading a driver can crash, so that comes second.
    from tuner.measure.lab import Lab
    from tuner.opencl.failure import failing_as

    last_word = time.monotonic()

    def say(kind: str, value: Any = None) -> None:
        nonlocal last_word
        channel.send((kind, value))
        last_word = time.monotonic()

    lab = Lab(beat=lambda: say("beat") if time.monotonic() - last_word > _BEAT_SECONDS else None)
    while True:
        method, arguments = channel.recv()
        last_word = time.monotonic()
        try:
            with failing_as("crash"):
                say("value", getattr(lab, method)(*arguments))
        except CltuneError as error:
            say("error", error)


if __name__ == "__main__":
    # The channel ends with the parent.
    with suppress(EOFError):
        main()
