"""What the shell offers after an option. Nothing here may fail or take long."""

from collections.abc import Iterable
from contextlib import suppress

import click
from click.shell_completion import CompletionItem

from tuner.errors import CltuneError
from tuner.hardware.device import KINDS
from tuner.space import catalog


def _starting(words: Iterable[str], typed: str) -> list[CompletionItem]:
    return [CompletionItem(word) for word in dict.fromkeys(words) if word.startswith(typed)]


def _all(context: click.Context) -> list[str]:
    return ["all"] * (context.command.name == "search")


def devices(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    return _starting([*KINDS, "gpu", *_all(context)], typed)


def spaces(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    """Where no name fits, a file is meant."""
    names = [*catalog.built_in_names(), *_all(context)]
    if context.command.name in ("compare", "export", "replay", "report"):
        from tuner.store.database import database_path
        from tuner.store.reader import open_reader

        with suppress(CltuneError), open_reader(database_path(context.params.get("db"))) as reader:
            names += [search.space for search in reader.own()]
    return _starting(names, typed) or [CompletionItem(typed, type="file")]


def dtypes(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    return _starting((dtype for space in catalog.spaces() for dtype in space.dtypes), typed)


def strategies(context: click.Context, option: click.Parameter, typed: str) -> list[CompletionItem]:
    from tuner.opencl.memory import STRATEGIES

    before, comma, _ = typed.rpartition(",")
    return _starting((before + comma + name for name in STRATEGIES), typed)
