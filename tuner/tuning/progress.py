"""Shows running searches on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from tuner.text import printable


class _Bars(Progress):
    def get_renderables(self) -> Iterator[RenderableType]:
        """A bar follows the clock also while no trial ends, as in a run-off."""
        for task in self.tasks:
            # Another thread's search may have just removed its bar.
            with suppress(KeyError):
                self.update(task.id, completed=task.fields["share_done"]())
        yield from super().get_renderables()


class ProgressDisplay:
    """Has a bar for each search on a terminal. Elsewhere, if asked to, it prints plain lines."""

    def __init__(self, wanted: bool | None) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        is_live = console.is_terminal or console.is_jupyter
        self._has_bars = is_live and wanted is not False
        self._has_lines = bool(wanted) and not is_live
        self.bars = _Bars(
            TextColumn("{task.description:9}"),
            BarColumn(16),
            TextColumn("{task.fields[figures]}"),
            TimeRemainingColumn(compact=True),
            TextColumn("{task.fields[label]}", markup=False),
            console=console,
            transient=True,
            # Redraw seldom, because drawing takes a core from a CPU that is being timed.
            refresh_per_second=2,
            redirect_stdout=False,
        )

    @contextmanager
    def shown(self) -> Iterator["ProgressDisplay"]:
        with self.bars if self._has_bars else nullcontext():
            yield self

    @contextmanager
    def bar(self, label: str, share_done: Callable[[], float]) -> Iterator[TaskID]:
        bar = self.bars.add_task(
            "preparing", total=1, figures="", label=printable(label), share_done=share_done
        )
        try:
            yield bar
        finally:
            self.bars.remove_task(bar)

    def say(self, line: str) -> None:
        if self._has_bars or self._has_lines:
            self.bars.console.print(printable(line))

    def log(self, line: str) -> None:
        """Prints a line only where there are no bars."""
        if self._has_lines:
            self.say(line)
