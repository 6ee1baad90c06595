"""Picks the plan that an application will run: looked up, and checked unless it was verified."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import NotTunedError
from tuner.measure import audit
from tuner.runtime.best import not_tuned
from tuner.runtime.fallback import answers
from tuner.runtime.found import Answer, Found, Question
from tuner.search.api import search
from tuner.space.plan import Plan
from tuner.store.shelf import opened
from tuner.trial import config_key, describe

# After so many borrowed configs have failed, only the default is tried.
_MOST_FAILURES = 4


@dataclass(frozen=True)
class Choice:
    found: Found
    plan: Plan


class Chooser:
    def __init__(self, path: Path, exact: bool, tune: float | None = None) -> None:
        self._path, self._exact, self._tune = path, exact, tune
        self._complaints: dict[tuple[str, str], str] = {}

    def choose(self, question: Question) -> Choice:
        failed: list[str] = []
        answer = self._next(question, failed)
        if self._tune is not None and not answer.found.is_exact:
            self._search(question)
            answer = self._next(question, failed)
        while True:
            found = answer.found
            if self._exact and not found.is_exact:
                raise not_tuned(question, found)
            plan = answer.problem.plan(found.config)
            complaint = self._complaint(answer, plan)
            if not complaint:
                return Choice(found, plan)
            failure = f"{describe(found.config)} failed its check on {question.device}: {complaint}"
            if found.match == "default":
                raise NotTunedError(
                    f"No known config of {question.space.name} is right at {question.size}. "
                    f"The default, {failure} Tune it for this size."
                )
            warnings.warn(f"{question.space.name}: {failure}", RuntimeWarning, stacklevel=2)
            failed.append(config_key(found.config))
            answer = self._next(question, failed)

    def _next(self, question: Question, failed: list[str]) -> Answer:
        # Opened each time, so that no check holds the database for seconds.
        with opened(self._path) as shelf:
            return next(
                answer
                for answer in answers(shelf, question)
                if answer.found.match == "default"
                or (len(failed) < _MOST_FAILURES and config_key(answer.found.config) not in failed)
            )

    def _complaint(self, answer: Answer, plan: Plan) -> str:
        if plan.key == answer.verified_key:
            return ""
        scope = plan.program_key if audit.holds_at_any_size(answer.problem) else plan.key
        key = (scope, config_key(answer.found.config))
        if key not in self._complaints:
            self._complaints[key] = audit.complaint(answer.problem, answer.found.config)
        return self._complaints[key]

    def _search(self, question: Question) -> None:
        search(
            question.space,
            device=question.device,
            size=question.size.dims,
            dtype=question.size.dtype,
            objective=question.objective or question.preferred,
            time=self._tune,
            db=self._path,
            progress=False,
        )
