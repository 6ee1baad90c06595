"""Picks the plan that an application will run: looked up, and checked unless it was verified."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

from tuner.errors import NotTunedError, UsersCodeError
from tuner.measure import audit
from tuner.runtime.fallback import answers
from tuner.runtime.found import Answer, Found, Question, not_tuned
from tuner.space.fingerprint import check_key, fingerprint, verdict_key
from tuner.space.plan import Arrays, Plan
from tuner.store import passed
from tuner.store.reader import open_reader
from tuner.trial import Config, config_key, describe
from tuner.tuning.api import run_search
from tuner.tuning.request import Options

# After so many configs have failed, only the default is tried.
_MOST_FAILURES = 6
_PEERS = 100


@dataclass(frozen=True)
class Choice:
    found: Found
    plan: Plan
    # Why its check says little, or nothing.
    weakness: str = ""


class Chooser:
    def __init__(self, path: Path, exact: bool, tune: float | None = None) -> None:
        self._path, self._exact, self._tune = path, exact, tune
        self._findings: dict[object, audit.Finding] = {}

    def choose(self, question: Question, callers: Callable[[], Arrays] | None = None) -> Choice:
        """`callers` gives the inputs of the call in hand, for where cltune's own will not do."""
        first = self._next(question, [])
        doubtful = audit.may_invent_indices(first.problem)
        if self._tune is not None and not first.found.is_exact:
            self._search(question, callers, doubtful)
            first = self._next(question, [])
        if self._exact and not first.found.is_exact:
            raise not_tuned(question, first.found)
        notes: list[str] = []
        try:
            if not (doubtful and callers):
                choice = self._on_own_data(question, first, notes, callers is not None)
                if choice:
                    return choice
            notes.clear()
            choice = self._first_right(question, first, notes, callers)
            notes += filter(None, [choice.weakness])
            return choice
        finally:
            for note in notes:
                warnings.warn(f"{question.space.name}: {note}", RuntimeWarning, stacklevel=2)

    def _on_own_data(
        self, question: Question, first: Answer, notes: list[str], has_callers: bool
    ) -> Choice | None:
        """None where the caller's data must decide."""
        found, problem = first.found, first.problem
        try:
            choice = self._first_right(question, first, notes, None)
            return None if choice.weakness and has_callers else choice
        except (UsersCodeError, NotTunedError) as error:
            unusable = isinstance(error, UsersCodeError) or audit.may_invent_indices(problem)
            # The user's own search found it right, perhaps on sorted data or the like.
            was_right = found.match != "default" and not found.starter
            if has_callers and (unusable or (was_right and audit.invents_data(problem))):
                return None
            if not (unusable and found.is_exact and was_right):
                raise
            notes[:] = [f"{describe(found.config)} could not be checked again. {error}"]
            return Choice(found, problem.plan(found.config))

    def _first_right(
        self,
        question: Question,
        answer: Answer,
        notes: list[str],
        callers: Callable[[], Arrays] | None,
    ) -> Choice:
        failed: list[Config] = []
        while True:
            found = answer.found
            plan = answer.problem.plan(found.config)
            finding = self._finding(question, answer, plan, callers)
            if not finding.complaint:
                return Choice(found, plan, finding.weakness)
            failure = (
                f"{describe(found.config)} failed its check on {question.device}: "
                f"{finding.complaint}"
            )
            if found.match == "default":
                raise NotTunedError(
                    f"No known config of {question.space.name} is right at {question.size}. "
                    f"The default, {failure} Tune it for this size."
                )
            notes.append(failure)
            failed.append(found.config)
            answer = self._next(question, failed)
            if self._exact and not answer.found.is_exact:
                raise not_tuned(question, answer.found)

    def _next(self, question: Question, failed: Sequence[Config]) -> Answer:
        # Opened each time, so that no check holds the database for seconds.
        with open_reader(self._path) as reader:
            left = (
                answer
                for answer in answers(reader, question, slow_too=bool(failed))
                if answer.found.match == "default"
                or (len(failed) < _MOST_FAILURES and answer.found.config not in failed)
            )
            first = next(left)
            if len(failed) < 2:
                return first
            # The fastest configs are alike, and may all have the value that is at fault.
            suspects = {item for config in failed for item in config.items()}
            peers = takewhile(lambda each: each.found.match == first.found.match, left)
            return max(
                [first, *islice(peers, _PEERS)],
                key=lambda answer: len(answer.found.config.items() - suspects),
            )

    def _finding(
        self, question: Question, answer: Answer, plan: Plan, callers: Callable[[], Arrays] | None
    ) -> audit.Finding:
        if plan.key == answer.verified_key:
            return audit.Finding()
        problem, config = answer.problem, answer.found.config
        scope = plan.program_key if audit.holds_at_any_size(problem) else plan.key
        key = (scope, config_key(config), problem.size.dtype, callers is None)
        if key in self._findings:
            return self._findings[key]
        checked = problem if callers else audit.smallest(problem, config)

        def mark(judged_by: str) -> str:
            place = (str(self._path.absolute()), problem.device.model)
            return fingerprint(place, plan.program_key, verdict_key(checked, config, judged_by))

        finding = audit.Finding()
        if not passed.has_passed(mark(question.check_key)):
            finding = audit.check(checked, config, callers and callers())
            if finding == audit.Finding():
                # A reference that keeps a cache or a count has another key by now.
                for judged_by in {question.check_key, check_key(problem.space)}:
                    passed.remember(mark(judged_by))
        # The next call's data may be better, or may not be at fault.
        if not (callers and finding != audit.Finding()):
            self._findings[key] = finding
        return finding

    def _search(
        self, question: Question, callers: Callable[[], Arrays] | None, doubtful: bool
    ) -> None:
        def search(inputs: Arrays) -> None:
            # With the shared locks, the application would wait for other searches.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                options = Options(
                    dtype=question.size.dtype,
                    inputs=inputs,
                    objective=question.objective or question.preferred,
                    time=self._tune,
                    db=self._path,
                    progress=False,
                )
                run_search(
                    question.space, question.device, question.size.dims, options, None, folder
                )

        try:
            search(callers() if callers and doubtful else {})
        except UsersCodeError:
            if doubtful or not callers:
                raise
            search(callers())
