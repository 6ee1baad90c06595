"""Options, shell completion and output that several commands share."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem

from tuner.errors import CltuneError, RequestError
from tuner.frontends import registry
from tuner.hardware.device import KINDS, Device
from tuner.objective import ENERGY, TIMED
from tuner.space.size import Size
from tuner.space.space import built_in_names
from tuner.text import labelled, printable
from tuner.trial import Trial

if TYPE_CHECKING:
    from tuner.runtime.query import Found


def _starting(words: Iterable[str], typed: str) -> list[CompletionItem]:
    return [CompletionItem(word) for word in dict.fromkeys(words) if word.startswith(typed)]


def _all(context: click.Context, option: click.Parameter) -> list[str]:
    """The word "all", where the option takes it."""
    command = context.command.name
    return ["all"] if command == "search" or (command, option.name) == ("export", "device") else []


def _complete_devices(
    context: click.Context, option: click.Parameter, typed: str
) -> list[CompletionItem]:
    return _starting([*KINDS, "gpu", *_all(context, option)], typed)


def _complete_spaces(
    context: click.Context, option: click.Parameter, typed: str
) -> list[CompletionItem]:
    """If no name starts with what was typed, complete a file name."""
    names = [*built_in_names(), *_all(context, option)]
    if context.command.name in ("compare", "export", "replay", "report"):
        from tuner.store.location import database_path
        from tuner.store.reader import open_reader

        with suppress(CltuneError), open_reader(database_path(context.params.get("db"))) as reader:
            names += [search.space for search in reader.own()]
    return _starting(names, typed) or [CompletionItem(typed, type="file")]


def _complete_dtypes(
    context: click.Context, option: click.Parameter, typed: str
) -> list[CompletionItem]:
    return _starting((dtype for space in registry.spaces() for dtype in space.dtypes), typed)


def _complete_strategies(
    context: click.Context, option: click.Parameter, typed: str
) -> list[CompletionItem]:
    from tuner.opencl.strategies import STRATEGIES

    before, comma, _ = typed.rpartition(",")
    return _starting((before + comma + name for name in STRATEGIES), typed)


def _existing_db(context: click.Context, option: click.Parameter, db: str | None) -> str | None:
    from tuner.store.database import require_database

    if not context.resilient_parsing:
        require_database(db)
    return db


Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# This type only enables shell completion. The library checks paths, with better messages.
file = click.Path(readable=False)


def device_option(**changes: Any) -> Decorator:
    settings: dict[str, Any] = {
        "metavar": "KIND|INDEX|NAME",
        "help": "cpu, gpu, apu (integrated), dgpu (discrete), or an index, id or part of a name "
        "from `cltune devices`. Default: a GPU if there is one.",
    }
    return click.option("--device", shell_complete=_complete_devices, **settings | changes)


def space_option(**changes: Any) -> Decorator:
    settings: dict[str, Any] = {
        "metavar": "NAME|FILE",
        "help": "A built-in from `cltune spaces`, or your own .py, .toml or T1 .json file.",
    }
    return click.option("--space", shell_complete=_complete_spaces, **settings | changes)


def objective_option(help: str, **settings: Any) -> Decorator:
    return click.option(
        "--objective",
        metavar="NAME",
        shell_complete=lambda context, option, typed: _starting([*TIMED, ENERGY], typed),
        help=f"What counts: {', '.join(TIMED)}, {ENERGY}, or a metric. {help}",
        **settings,
    )


def memory_option(help: str) -> Decorator:
    return click.option("--memory", metavar="LIST", shell_complete=_complete_strategies, help=help)


def json_option(keys: str) -> Decorator:
    return click.option("--json", "as_json", is_flag=True, help=f"Print JSON with {keys}.")


def dtype_option(help: str = "Such as float32 or float64.") -> Decorator:
    return click.option(
        "--dtype", metavar="TYPE", shell_complete=_complete_dtypes, callback=_not_float, help=help
    )


def _not_float(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text and "float" in map(str.strip, text.split(",")):
        raise click.BadParameter("float has 32 bits in C but 64 in NumPy. Say float32 or float64.")
    return text


size_help = "As 1080x1920 or height=1080,filter=5. Other dimensions keep their defaults."
size_option = click.option("--size", metavar="SIZE", help=size_help)
_db_help = "The database. Default: $CLTUNE_DB, else cltune.db in your data folder."
db_option = click.option("--db", type=file, help=_db_help)
# For commands that only read. Their functions take a missing file, because an application may
# name its database before its first search.
stored_db_option = click.option(
    "--db", type=file, help=f"{_db_help} It must exist.", callback=_existing_db
)
results_option = click.option(
    "--results",
    multiple=True,
    type=file,
    help="A results file or a folder of them, preferred to those shipped with cltune. Repeatable.",
)
cluster_option = click.option(
    "--cluster",
    metavar="ADDRESS",
    help="Use the workers of this Dask scheduler, as tcp://head:8786 or scheduler.json.",
)
seed_option = click.option(
    "--seed", type=int, metavar="N", help="Seeds the random choices. Timings still vary."
)
sampler_option = click.option(
    "--sampler",
    type=click.Choice(["model", "tpe", "random", "exhaustive"]),
    default="model",
    show_default=True,
    help="How the next config is chosen.",
)
tuned_objective_option = objective_option("Default: the first of these that was tuned for.")
stored_device_help = "By kind, id or name, or as NAME@DRIVER."
exact_option = click.option(
    "--exact", is_flag=True, help="Fail unless a config was tuned for this device, size and source."
)


def assignments(flag: str, given: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given:
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value):
            raise RequestError(f"Cannot read {flag} {text!r}. Write it as NAME=VALUE.")
        if name in pairs:
            raise RequestError(f"{flag} gives {name} twice. Give it once.")
        pairs[name] = value
    return pairs


def refuse_options(names: Collection[str], subject: str) -> None:
    """Raises if the command was given one of these options, which do not apply to the subject."""
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source is ParameterSource.COMMANDLINE:
            raise RequestError(f"{option.opts[0]} does not apply to {subject}. Leave it out.")


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_rows(title: str, rows: Sequence[tuple[str, str]]) -> None:
    click.secho(printable(title), bold=True)
    click.echo(labelled(rows, indent="  "))


def device_json(device: Device) -> dict[str, Any]:
    return {name: getattr(device, name) for name in ("index", "id", "name", "kind", "driver")}


def size_json(size: Size) -> dict[str, Any]:
    return {"size": size.dims, "dtype": size.dtype}


def found_json(found: "Found") -> dict[str, Any]:
    public = {name: value for name, value in vars(found).items() if not name.startswith("_")}
    return {**public, "device": device_json(found.device), **size_json(found.size)}


def trial_json(trial: Trial) -> dict[str, Any]:
    fields = ("config", "status", "time_ms", "interval_ms", "upload_ms", "kernel_ms", "download_ms")
    present = [name for name in ("metrics", "launch_ms") if getattr(trial, name)]
    return {name: getattr(trial, name) for name in (*fields, *present)}
