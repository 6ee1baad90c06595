"""Shows running searches on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn

from tuner.text import milliseconds, printable
from tuner.trial import Trial, describe
from tuner.tuning.request import Budget


class SearchProgress:
    """One search's progress. Its text is computed at each redraw, so the time left counts down."""

    def __init__(self, budget: Budget, on_record: Callable[[Trial], None]) -> None:
        self._budget, self._on_record = budget, on_record
        self.stage = "preparing"
        self.done = self._failed = 0
        self.best: Trial | None = None

    def count(self, trial: Trial) -> None:
        self.done += 1
        self._failed += not trial.right

    def add(self, trial: Trial) -> None:
        self.count(trial)
        if trial.right and (self.best is None or trial.ms() < self.best.ms()):
            self.best = trial
            self._on_record(trial)

    def share_done(self) -> float:
        left, elapsed = self._budget.seconds_left(self.done), self._budget.elapsed
        return 0 if left is None else elapsed / (elapsed + left)

    def __str__(self) -> str:
        left = self._budget.seconds_left(self.done)
        parts = [
            f"{self.done} tried" + (f" ({self._failed} failed)" if self._failed else ""),
            f"best {milliseconds(self.best.ms())}" if self.best else "",
            "" if left is None else f"{left // 60:.0f}:{left % 60 // 1:02.0f} left",
        ]
        return ", ".join(filter(None, parts))


class _Bars(Progress):
    def get_renderables(self) -> Iterator[RenderableType]:
        for task in self.tasks:
            status = task.fields["status"]
            task.completed, task.description = status.share_done(), status.stage
        yield from super().get_renderables()


class ProgressDisplay:
    """Shows bars on a terminal. Elsewhere, if asked to, it prints a line for each new best."""

    def __init__(self, wanted: bool | None) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        live = self._console.is_terminal or self._console.is_jupyter
        self._logging = bool(wanted) and not live
        self._bars = None
        if live and wanted is not False:
            texts = ("{task.description:9}", "{task.fields[status]}", "{task.fields[label]}")
            stage, state, label = (TextColumn(text, markup=False) for text in texts)
            # Redraw seldom, because drawing takes a core from a CPU that is being timed.
            self._bars = _Bars(
                *(stage, BarColumn(16), state, label),
                console=self._console,
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
            )

    @contextmanager
    def shown(self) -> Iterator["ProgressDisplay"]:
        with self._bars or nullcontext():
            yield self

    def say(self, line: str, on_terminal: bool = True) -> None:
        if (self._bars and on_terminal) or self._logging:
            self._console.print(printable(line))

    @contextmanager
    def tracking(self, budget: Budget, label: str) -> Iterator[SearchProgress]:
        def log(trial: Trial) -> None:
            if self._logging:
                self.say(f"{label}{': ' * bool(label)}{status}: {describe(trial.config)}")

        status = SearchProgress(budget, log)
        if self._bars is None:
            yield status
            return
        bar = self._bars.add_task("", total=1, status=status, label=printable(label))
        try:
            yield status
        finally:
            self._bars.remove_task(bar)
