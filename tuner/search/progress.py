"""Shows a running search on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn

from tuner.search.budget import Budget
from tuner.text import milliseconds
from tuner.trial import Trial, describe


class Status:
    """The search's state, which is drawn afresh so that the time left keeps counting down."""

    def __init__(self, budget: Budget, on_record: Callable[[Trial], None]) -> None:
        self._budget, self._on_record = budget, on_record
        self.stage = "preparing"
        self.done = self._failed = 0
        self.best: Trial | None = None

    def add(self, trial: Trial) -> None:
        self.done += 1
        self._failed += not trial.right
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


class _Bar(Progress):
    status: Status | None = None

    def get_renderables(self) -> Iterator[RenderableType]:
        if status := self.status:
            stage, share = status.stage, status.share_done()
            self.update(self.task_ids[0], completed=share, description=stage, state=str(status))
        yield from super().get_renderables()


@contextmanager
def showing(budget: Budget, wanted: bool | None) -> Iterator[Status]:
    """A bar on a terminal. Elsewhere a line for each new best, if progress was asked for."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    live = console.is_terminal or console.is_jupyter

    def log(trial: Trial) -> None:
        if wanted and not live:
            console.print(f"{status}: {describe(trial.config)}")

    status = Status(budget, log)
    if wanted is False or not live:
        yield status
        return
    columns = TextColumn("{task.description:9}"), BarColumn(24), TextColumn("{task.fields[state]}")
    # Drawing takes a core from a CPU that is being timed, so it is done seldom.
    bar = _Bar(
        *columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False
    )
    bar.add_task("", total=1, state="")
    bar.status = status
    with bar:
        yield status
