"""Measures other devices' winners on the devices that are present."""

from collections.abc import Sequence
from pathlib import Path

from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import Device
from tuner.measure.evaluator import retime
from tuner.measure.setup import DEFAULT_TIMEOUT, Setup, require_fit
from tuner.reporting.review import Review
from tuner.reporting.scope import ReportScope, reviews_to_compare
from tuner.space.problem import Problem
from tuner.store.database import writing
from tuner.store.namesakes import ran_on
from tuner.store.reader import open_reader
from tuner.store.writer import SearchWriter
from tuner.text import counted
from tuner.trial import Config, config_key

_SECONDS = 2.0


def measure_cells(
    path: Path,
    scope: ReportScope,
    memory: str | Sequence[str] | None,
    here: Sequence[Device],
) -> list[str]:
    """Stores the new timings as a run-off without a winner. Returns notes for the user."""
    with open_reader(path) as reader:
        reviews = reviews_to_compare(reader, scope).reviews
        to_time = {review: _other_winners(review, reviews) for review in reviews}
    space = scope.space
    if all(review.search.foreign for review in reviews):
        raise RequestError("These results are another tuner's, with no kernel that cltune can run.")
    if space is None or not any(review.is_current for review in reviews):
        raise RequestError(
            f"Measuring needs {scope.name} as it was searched. "
            "Give --space the FILE.py of that version, or search again."
        )
    notes = []
    for review, others in to_time.items():
        search = review.search
        device = next((each for each in here if ran_on(search, each)), None)
        if device is None:
            continue
        if not review.is_current:
            notes.append(f"{device} ran another version of {scope.name}. Search on it again first.")
            continue
        size = space.size(search.size.dims, search.size.dtype)
        problem = Problem(space, size, device, search.objective)
        domain, incumbent = problem.narrowed({}, memory), problem.from_stored(review.winner.config)
        wanted = map(problem.from_stored, others)
        visitors = {config_key(config): config for config in wanted if config and config in domain}
        if incumbent is None or incumbent not in domain:
            notes.append(f"{device} was not measured, since its own winner is ruled out here.")
        elif visitors:
            _time_in_turn(path, problem, incumbent, list(visitors.values()))
            notes.append(f"Measured {counted(len(visitors), 'other winner')} on {device}.")
        else:
            notes.append(f"No other winner can run on {device}.")
    return notes or ["None of these devices is here, with that driver. Search on this one first."]


def _other_winners(review: Review, reviews: Sequence[Review]) -> list[Config]:
    """Those with a time are timed again, because it may be that of one noisy trial."""
    winners = filter(None, (review.carried(other.winner.config) for other in reviews))
    others = (winner for winner in winners if winner != review.winner.config)
    return [winner for winner in others if review.cell(winner).state != "infeasible"]


def _time_in_turn(
    path: Path, problem: Problem, incumbent: Config, visitors: Sequence[Config]
) -> None:
    setup = Setup.of(problem)
    require_fit(setup)
    with writing(path) as db:
        entrants = retime(problem, setup, [incumbent, *visitors], incumbent, _SECONDS)
        own = next((trial for trial in entrants if trial.config == incumbent), None)
        if not (own and own.right):
            cause = own.message if own else "it crashed"
            raise CltuneError(
                f"The winner of {problem.device} fails there now: {cause} Search again."
            )
        writer = SearchWriter(db, problem, fresh=False, timeout=DEFAULT_TIMEOUT, inputs=setup.given)
        writer.add_run_off(entrants, None)
