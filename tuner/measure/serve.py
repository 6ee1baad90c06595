"""The worker process: takes pickled requests for a `Lab` from its parent, and answers them."""

import ctypes
import os
import pickle
import queue
import resource
import signal
import sys
import threading
import time
from typing import Any

from tuner.errors import CltuneError

_PR_SET_PDEATHSIG = 1
_BEAT_SECONDS = 0.05


def main() -> None:
    if sys.platform == "linux":
        # Works even while a driver call holds the interpreter's lock.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.fdopen(os.dup(1), "wb")
    # A kernel's printf must not land among the answers.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()

    from tuner.measure.lab import Lab
    from tuner.opencl.failure import failing_as

    last_word = time.monotonic()

    def say(kind: str, value: Any = None) -> None:
        nonlocal last_word
        data = pickle.dumps((kind, value), pickle.HIGHEST_PROTOCOL)
        answers.write(len(data).to_bytes(8) + data)
        answers.flush()
        last_word = time.monotonic()

    lab = Lab(beat=lambda: say("beat") if time.monotonic() - last_word > _BEAT_SECONDS else None)
    while True:
        method, arguments = requests.get()
        last_word = time.monotonic()
        try:
            with failing_as("crash"):
                say("value", getattr(lab, method)(*arguments))
        except CltuneError as error:
            say("error", error)


def _listen(requests: queue.SimpleQueue[Any]) -> None:
    """The end of the pipe means that the parent has gone, whatever the kernel is doing."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
