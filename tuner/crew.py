"""Threads that wait to work beside their caller, and start sooner than a thread pool's."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

from tuner.system.machine import after_fork

T = TypeVar("T")
Inbox = SimpleQueue[Callable[[], None]]

_idle: list[Inbox] = []
# A forked child has none of the threads.
after_fork(_idle.clear)


def together(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Runs the first job in this thread and each other in its own, and waits for all."""
    results: list[Any] = [None] * len(jobs)
    errors: list[BaseException] = []
    done: SimpleQueue[None] = SimpleQueue()

    def hand_over(number: int, inbox: Inbox) -> None:
        def work() -> None:
            try:
                results[number] = jobs[number]()
            except BaseException as error:
                errors.append(error)
            _idle.append(inbox)
            done.put(None)

        inbox.put(work)

    running = 0
    try:
        for number in range(1, len(jobs)):
            hand_over(number, _helper())
            running += 1
        results[0] = jobs[0]()
        while running:
            done.get()
            running -= 1
    finally:
        # After an error or Ctrl-C too, no job may outlive the call that lent it memory.
        for _ in range(running):
            done.get()
    if errors:
        raise errors[0]
    return results


def _helper() -> Inbox:
    try:
        return _idle.pop()
    except IndexError:
        inbox: Inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="cltune-crew", daemon=True).start()
        return inbox


def _serve(inbox: Inbox) -> None:
    while True:
        inbox.get()()
