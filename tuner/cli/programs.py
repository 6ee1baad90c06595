"""The command `capture`, and what `search`, `export` and `report` do with a program or a recording.

The package `programs` is imported only when it is needed, because it loads OpenCL.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tuner.cli import shared
from tuner.errors import CltuneError, RequestError
from tuner.frontends.capture import recording as files
from tuner.frontends.capture.recording import Recording
from tuner.programs import recorder
from tuner.space.space import built_in_names
from tuner.system import shell
from tuner.text import printable

# A short search must not cut short a program whose kernels the driver is still compiling.
_LEAST_RECORDING_SECONDS = 30
_STANDARD_ERROR = 2

disk_option = click.option(
    "--disk",
    type=float,
    default=recorder.DEFAULT_DISK_GIB,
    show_default=True,
    metavar="GIB",
    help="The most data that a program's recording keeps.",
)


def is_recording(space: str | None) -> bool:
    return space not in built_in_names() and files.is_recording(space)


def _say(line: str) -> None:
    click.echo(printable(line), err=True)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- PROGRAM ARGS...", type=shared.file)
@click.option(
    "--out",
    required=True,
    type=shared.file,
    help="The folder to record into. It must be new, empty, or a recording to replace.",
)
@click.option(
    "--time",
    type=float,
    default=recorder.DEFAULT_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="Stop the program after this long.",
)
@disk_option
@shared.json_option("kernels and transfers, each with name, size, count, seconds and share")
def capture(command: tuple[str, ...], out: str, time: float, disk: float, as_json: bool) -> None:
    """Record a program, and show where its time goes.

    \b
    cltune capture --out recording -- ./app input.dat
    """
    from tuner.programs import summary

    output = _STANDARD_ERROR if as_json else None
    recording, _ = recorder.capture(recorder.Program(command), out, time, disk, output, _say)
    if as_json:
        shared.print_json(summary.recording_json(recording))
    else:
        click.echo(summary.where_the_time_goes(recording))
        click.echo(f"To tune it, run: cltune search --space {shell.quote(out)}")


def search(
    command: Sequence[str],
    spaces: Sequence[str],
    devices: Sequence[str],
    as_json: bool,
    verbose: bool,
    given: Mapping[str, Any],
) -> None:
    from tuner.programs import comparing, summary, tuning

    if len(spaces) + bool(command) > 1 or len(devices) > 1:
        raise RequestError("Give one program or one recording, and at most one device.")
    unfit = ("size", "dtype", "inputs", "objective", "metrics", "values", "cluster")
    shared.refuse_options(unfit, "a program")
    device = next(iter(devices), None)
    names = ("trials", "time", "memory", "sampler", "timeout", "seed", "fresh", "db")
    options = tuning.checked_options(**{name: given[name] for name in names})
    program = ended = None
    if command:
        program = recorder.Program(command)
        seconds = max(options.time or recorder.DEFAULT_SECONDS, _LEAST_RECORDING_SECONDS)
        output = _STANDARD_ERROR if as_json else None
        recording, ended = recorder.capture(program, None, seconds, given["disk"], output, _say)
    else:
        shared.refuse_options(["disk"], "a recording")
        recording = Recording(spaces[0])
    click.echo(summary.where_the_time_goes(recording) + "\n", err=as_json)

    tuned = tuning.tune(recording, device, options, given["exact"])
    gain, notes = None, []
    if program and ended and not tuned.was_interrupted:
        try:
            gain = comparing.Comparison(program, ended, tuned).gain(_say)
        except comparing.NotComparedError as error:
            notes.append(str(error))
        except KeyboardInterrupt:
            tuned.was_interrupted = True
    if as_json:
        shared.print_json(summary.tuning_json(tuned, gain, notes))
    else:
        click.echo(summary.what_was_gained(tuned, gain, notes, command, given["db"], verbose))
    if tuned.was_interrupted:
        raise KeyboardInterrupt


def export(out: str | None, as_json: bool, given: Mapping[str, Any]) -> None:
    from tuner.programs.export import as_kernels, as_layer
    from tuner.store.location import database_path
    from tuner.store.outputs import output_path, write_output

    unfit = ("size", "dtype", "include", "objective", "exact", "config", "name", "results")
    shared.refuse_options(unfit, "a recording")
    if given["format"] not in ("cl", "layer") or len(given["device"]) > 1:
        raise RequestError("For a recording, give --format cl or --format layer, and one device.")
    recording = Recording(given["space"])
    device, db = next(iter(given["device"]), None), given["db"]
    if given["format"] == "layer":
        if out is None:
            raise RequestError("A layer is a folder. Name it with --out.")
        library = as_layer(recording, device, db, out)
        document = {"out": out, "environment": {"OPENCL_LAYERS": str(library)}}
        text = f"Wrote {out}. Run the program with:\n  OPENCL_LAYERS={shell.quote(str(library))}\n"
    elif out is None:
        text = as_kernels(recording, device, db)
        document = {"text": text}
    else:
        target = output_path(out, database_path(db), [], recording.folder.rglob("*"))
        write_output(target, as_kernels(recording, device, db))
        document, text = {"out": out}, f"Wrote {out}\n"
    if as_json:
        shared.print_json(document)
    else:
        click.echo(text, nl=False)


def with_kernels_of_recordings(spaces: Sequence[str], db: str | None) -> list[str]:
    """Replaces each recording, and each program's name, by its kernels that were searched."""
    from tuner.store.location import database_path
    from tuner.store.reader import open_reader

    names = []
    for name in (space for space in spaces if not is_recording(space)):
        with open_reader(database_path(db)) as reader:
            stored = reader.space_names()
        kernels = [each for each in stored if each.startswith(f"{Path(name).name}:")]
        names += kernels if kernels and name not in stored else [name]
    for folder in filter(is_recording, spaces):
        recording = Recording(folder)
        with open_reader(database_path(db)) as reader:
            own = [
                x for x in map(recording.space_name, recording.kernels) if reader.own(1, space=x)
            ]
        if not own:
            raise CltuneError(
                f"No kernel of {folder} was searched. Run: cltune search --space {folder}"
            )
        names += own
    return [*dict.fromkeys(names)]
