"""What `search_many` returns, and its table of winners."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tuner.formats.data_frame import data_frame
from tuner.hardware.device import Device
from tuner.objective import in_words
from tuner.space.problem import Problem
from tuner.space.size import Size
from tuner.space.space import BaseSpace
from tuner.terms import glossary
from tuner.text import (
    blocks_html,
    bullets,
    figures,
    milliseconds,
    printable,
    table,
    table_text,
    wrapped,
)
from tuner.trial import describe_transfers
from tuner.tuning.result import (
    Result,
    device_names,
    summary,
    sure_gain,
    trial_rows,
    usage,
    warning_rows,
    winner,
)

if TYPE_CHECKING:
    import pandas

_NO_WINNERS = "No search got as far as a right config."


@dataclass(frozen=True)
class Failure:
    space: BaseSpace
    device: Device
    size: Size
    message: str


@dataclass(frozen=True, repr=False)
class Results:
    """What `search_many` found. Print it for a table of winners.

    Attributes:
        searches: The `Result` of each search that found a winner.
        failures: The other searches, each with `space`, `device`, `size` and `message`.
        skipped: Why some combinations of space, size and device were not searched.
        notes: Remarks, as a list of sentences.
        fastest: For each space, which device wins and from which size, in sentences.
    """

    searches: list[Result]
    failures: list[Failure]
    skipped: list[str]
    notes: list[str]
    fastest: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        return winners(self)

    def _repr_html_(self) -> str:
        return _winners_html(self)

    def details(self) -> str:
        """Returns each search's `details()`, and then the table of winners."""
        plain = (result.details() for result in self.searches if not result.rule)
        return "\n\n".join([*plain, winners(self, verbose=True)])

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns the trials of all searches as one pandas `DataFrame`."""
        return data_frame([row for result in self.searches for row in trial_rows(result)])


def winners(results: Results, verbose: bool = False) -> str:
    plain, blocks = [result for result in results.searches if not result.rule], []
    if plain:
        rows = _rows_of_winners(results, plain)
        top = table_text(table(_winners_title(results), rows, labels=4)).split("\n")
        configs = (wrapped(_config_and_metrics(r), " " * 6, " " * 6) for r in plain)
        blocks.append("\n".join([*top[:2], *map("\n".join, zip(top[2:], configs, strict=True))]))
    blocks += [summary(result, verbose) for result in results.searches if result.rule]
    return "\n\n".join(filter(None, [*blocks, *_remarks(results, plain)])) or _NO_WINNERS


def _winners_html(results: Results) -> str:
    plain, parts = [result for result in results.searches if not result.rule], []
    if plain:
        configs = ["config", *map(_config_and_metrics, plain)]
        pairs = zip(_rows_of_winners(results, plain), configs, strict=True)
        rows = [[*row, config] for row, config in pairs]
        parts.append(blocks_html([table(_winners_title(results), rows, labels=4)]))
    parts += [result._repr_html_() for result in results.searches if result.rule]
    if any(remarks := _remarks(results, plain)):
        parts.append(blocks_html(remarks))
    return "\n".join(parts) or _NO_WINNERS


def _winners_title(results: Results) -> str:
    return f"Winners. Each time is for {in_words(results.searches[0].objective)}."


def _config_and_metrics(result: Result) -> str:
    parts = [winner(result), describe_transfers(result.best.config), figures(result.best.metrics)]
    return "; ".join(filter(None, parts))


def _rows_of_winners(results: Results, plain: Sequence[Result]) -> list[list[str]]:
    names = device_names(results.searches)
    head = ["device", "space", "size", "dtype", "time", "against untuned", "tried"]
    rows = [
        [
            names[result.device] + (f" x{result.instances}" if result.instances > 1 else ""),
            result.space.name,
            result.size.short,
            result.size.dtype,
            milliseconds(result.best.ms()),
            _gain(result),
            str(len(result.trials)),
        ]
        for result in plain
    ]
    return [head, *rows]


def _remarks(results: Results, plain: Sequence[Result]) -> list[str]:
    failed = [f"{about(f)}: {' '.join(f.message.split())}" for f in results.failures]
    notes = [*results.notes, *(f"{about(r)}: {text}" for r in plain for _, text in warning_rows(r))]
    if terms := glossary(" ".join([*failed, *notes])):
        notes.append(terms)
    # Code is not wrapped, so that it can be copied.
    code = dict.fromkeys(f"  {printable(usage(result).python())}" for result in plain)
    return [
        bullets("Fastest device", results.fastest),
        bullets("Failed", failed),
        bullets("Skipped", results.skipped),
        bullets("Notes", notes),
        "\n".join(["In Python", *code]) if code else "",
    ]


def about(search: Result | Failure | Problem, sizes: str | None = None) -> str:
    return f"{search.space.name} {sizes or search.size.short} on {search.device.name}"


def _gain(result: Result) -> str:
    if not result.baseline.right:
        return "untuned failed"
    return sure_gain(result.best, result.baseline) or "within noise"
