"""Runs several searches: one after another on a device, and at once where none disturbs another."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from tuner.errors import CltuneError, RequestError
from tuner.fleet.fleet import Team
from tuner.hardware.device import Device
from tuner.measure.setup import Clock
from tuner.search.agenda import Agenda
from tuner.search.live import LiveSearch
from tuner.search.progress import Board
from tuner.search.request import Options, Task
from tuner.search.result import Failure, Interrupted, Result, Results
from tuner.search.summary import about
from tuner.system.processes import first_done
from tuner.text import milliseconds
from tuner.trial import Trial


def disturb(ours: Sequence[Device], theirs: Sequence[Device]) -> bool:
    """Compiling for any device takes the cores and the memory of a CPU or an APU beside it."""
    return any(
        a.machine == b.machine and (a.shares_host or b.shares_host or a.slot == b.slot)
        for a in ours
        for b in theirs
    )


class ManySearches:
    def __init__(self, teams: Sequence[Team], agenda: Agenda, options: Options) -> None:
        self._teams, self._agenda = teams, agenda
        self._options = replace(options, on_trial=_in_turn(options.on_trial))
        self._outcomes: dict[Task, Result | Failure] = {}
        self._mistakes: list[RequestError] = []
        self._stop = threading.Event()
        self._board = Board(options.progress)

    def run(self) -> Results:
        waiting = [pair for pair in zip(self._teams, self._agenda.tasks, strict=True) if pair[1]]
        running: dict[Future[None], list[Device]] = {}
        try:
            with self._board.shown(), ThreadPoolExecutor(len(waiting), "cltune-search") as threads:
                try:
                    while waiting or running:
                        for team, tasks in list(waiting):
                            devices = [team.device, *team.members()]
                            if not any(disturb(devices, others) for others in running.values()):
                                running[threads.submit(self._search_each, team, tasks)] = devices
                                waiting.remove((team, tasks))
                        for future in first_done(running):
                            del running[future]
                            future.result()
                finally:
                    self._stop.set()
        except KeyboardInterrupt:
            raise Interrupted(self._results()) from None
        # What is wrong with every search is wrong with the request.
        if len(self._mistakes) == len(self._outcomes):
            raise self._mistakes[0]
        return self._results()

    def _search_each(self, team: Team, tasks: Sequence[Task]) -> None:
        for task in tasks:
            problem = task.problem
            label = about(problem)
            try:
                search = LiveSearch(task, team, self._options, Clock())
                self._outcomes[task] = result = search.run(self._board, label, self._stop)
                self._board.say(f"Tuned {label}: {milliseconds(result.best.ms())}")
            except Interrupted as interruption:
                if isinstance(interruption.result, Result):
                    self._outcomes[task] = interruption.result
            except CltuneError as error:
                self._mistakes += [error] if isinstance(error, RequestError) else []
                self._outcomes[task] = Failure(
                    problem.space, problem.device, problem.size, str(error)
                )
                self._board.say(f"Failed: {label}")
            if self._stop.is_set():
                return

    def _results(self) -> Results:
        ordered = [self._outcomes.get(task) for tasks in self._agenda.tasks for task in tasks]
        return Results(
            [each for each in ordered if isinstance(each, Result)],
            [each for each in ordered if isinstance(each, Failure)],
            self._agenda.skipped,
            self._teams[0].fleet.notes,
        )


def _in_turn(callback: Callable[[Trial], object] | None) -> Callable[[Trial], object] | None:
    """A user's function need not be safe for threads."""
    lock = threading.Lock()

    def locked(trial: Trial) -> None:
        assert callback
        with lock:
            callback(trial)

    return locked if callback else None
