"""The commands that prepare or measure: `devices`, `spaces`, `init`, `search`, `check`, `probe`."""

from dataclasses import asdict
from typing import Any

import click

import tuner
from tuner.cli import programs, shared
from tuner.errors import CltuneError, RequestError
from tuner.hardware.device import KINDS, Device, is_all, matching
from tuner.measure.setup import DEFAULT_TIMEOUT
from tuner.space.size import Named
from tuner.system import shell
from tuner.text import wall_clock_note
from tuner.tuning.result import Result
from tuner.tuning.winners import Failure, Results

_INTERNAL = ("position", "slot", "machine", "group_multiple")


def _input_option(help: str) -> shared.Decorator:
    return click.option("--input", "inputs", multiple=True, metavar="NAME=FILE.npy", help=help)


@click.command()
@click.option(
    "--set-kind",
    type=(str, click.Choice([*KINDS, "auto"])),
    metavar="DEVICE cpu|apu|dgpu|auto",
    help="Override a device's kind from now on. `auto` undoes that.",
)
@shared.cluster_option
@shared.json_option("each device's fields of tuner.Device, among them fault and timer_fault")
def devices(set_kind: tuple[str, str] | None, cluster: str | None, as_json: bool) -> None:
    """List the OpenCL devices, with their kinds, drivers and limits.

    A device that cannot build a trivial kernel is marked, and so is one whose event timer is wrong.

    \b
    cltune devices
    cltune devices --set-kind 1 apu
    cltune devices --cluster tcp://head:8786
    """
    if set_kind and cluster is not None:
        raise RequestError(
            "A kind is set for one machine. Run --set-kind there, without --cluster."
        )
    if set_kind:
        selector, kind = set_kind
        _set_kind(selector, kind)
    found = tuner.devices(cluster)
    if as_json:
        shared.print_json([_device_json(device) for device in found])
        return
    for device in found:
        shared.print_rows(f"{device.index}  {device.name}", _device_rows(device))


def _set_kind(selector: str, word: str) -> None:
    # Imported here, because that module loads OpenCL.
    from tuner.opencl import discovery

    chosen = matching(selector, tuner.devices())
    if len({device.id for device in chosen}) > 1:
        raise RequestError(f"Several devices match {selector!r}. Give an index.")
    discovery.set_kind(chosen[0], next((kind for kind in KINDS if kind == word), None))


def _device_json(device: Device) -> dict[str, Any]:
    facts = {name: fact for name, fact in asdict(device).items() if name not in _INTERNAL}
    faults = {name: facts[name] or None for name in ("fault", "timer_fault")}
    return {**facts, "memory": list(device.memory), **faults}


def _device_rows(device: Device) -> list[tuple[str, str]]:
    limits = (
        f"{device.compute_units} compute units, groups of {device.max_group_size}, "
        f"{device.local_memory // 1024} KiB local, {device.global_memory / 2**30:.1f} GiB global, "
        f"{device.max_buffer / 2**30:.1f} GiB a buffer, {'' if device.float64 else 'no '}float64"
    )
    rows = []
    if device.fault:
        rows.append(("UNUSABLE", device.fault))
    if device.workers:
        rows.append(("host", f"{device.host}: {', '.join(device.workers)}"))
    rows += [
        ("kind", f"{device.kind}: {device.kind_reason}"),
        ("architecture", device.architecture),
        ("driver", device.driver),
        ("id", device.id),
        ("limits", limits),
        ("memory", f"{', '.join(device.memory)} (the ways in which arrays can reach it)"),
    ]
    if device.timer_fault:
        rows.append(("timer", wall_clock_note(device.timer_fault)))
    return rows


@click.command()
@shared.json_option("each one's name, description, dims, optional_dims, dtypes and params")
def spaces(as_json: bool) -> None:
    """List the built-in operations, with their sizes and parameters.

    \b
    cltune spaces --json
    """
    if as_json:
        fields = ("name", "description", "dims", "optional_dims", "dtypes", "params")
        shared.print_json([{name: getattr(s, name) for name in fields} for s in tuner.spaces()])
        return
    for space in tuner.spaces():
        optional = [
            f"{name}={'|'.join(default.names) if isinstance(default, Named) else default}"
            for name, default in space.optional_dims.items()
        ]
        rows = [("--size", space.size().text)]
        if optional:
            rows.append(("optional", " ".join(optional)))
        rows.append(("--dtype", ", ".join(space.dtypes)))
        rows.append(("--input", ", ".join(buffer.name for buffer in space.inputs)))
        for name, values in space.params.items():
            rows.append(("--set", f"{name}={','.join(map(str, values))}"))
        shared.print_rows(f"{space.name}: {space.description}", rows)


@click.command()
@click.argument("file", type=shared.file)
@click.option("--kernel", metavar="NAME", help="Which kernel, or several as in a,b. Default: all.")
@click.option("--out", type=shared.file, help="The file to write. Default: FILE with .toml.")
@shared.device_option(help="The device whose predefined macros decide each #if.")
@click.option("--options", default="", metavar="TEXT", help="Compiler options, such as -DN=4.")
@shared.json_option("out, the file that was written")
def init(as_json: bool, **options: Any) -> None:
    """Describe your kernels in a TOML file that a search takes.

    The sizes, shapes and values in that file are guesses, so check them. Several kernels become
    launches that repeat together.

    \b
    cltune init kernel.cl
    """
    written = str(tuner.init(**options))
    if as_json:
        shared.print_json({"out": written})
    else:
        click.echo(f"Wrote {written}. Check its sizes, shapes and values, and then run:")
        click.echo(f"  cltune search --space {shell.quote(written)}")


@click.command(
    epilog="""
    The JSON of one search has space, device, size, dtype, objective, best, baseline (the untuned
    kernel), ties, trials (this run's count by status), resumed, interrupted, instances, seconds,
    notes, roofline and direct. Each of best, baseline and ties has config, status, time_ms,
    interval_ms, upload_ms, kernel_ms, download_ms, and any metrics and launch_ms. Where they apply,
    there are front, worth, parts, rule and held_out. All are as in tuner.Result, and direct also
    has its gain.

    The JSON of several searches, or of a cluster's, has searches (a list of the above), failures,
    skipped, notes and fastest.

    The JSON of a program has recorded (as for capture), kernels (each with space, config, gain,
    exact and left_alone), buffers, notes and both_ways. That has the seconds of the program and of
    its kernels, without the winners and with them. The program then prints to standard error.
    """
)
@click.argument("command", nargs=-1, metavar="[-- PROGRAM ARGS...]", type=shared.file)
@shared.device_option(
    multiple=True,
    help="cpu, gpu, apu, dgpu, one from `cltune devices`, all, or two that share each call, as in "
    "cpu+gpu. Default: a GPU if there is one, or the device that the program used.",
)
@shared.space_option(
    multiple=True,
    help="A built-in operation from `cltune spaces`, your own .py, .toml or T1 .json file, the "
    "folder of a recorded program, or all.",
)
@click.option(
    "--size",
    multiple=True,
    metavar="SIZE",
    help=f"{shared.size_help} Or a range as in m=1..4096, or @sizes.csv, or all.",
)
@shared.dtype_option()
@_input_option("Tune on your own array, which also sets the size. Repeatable.")
@shared.objective_option(
    "call times a kernel with its transfers, and kernel without. kernel:energy combines two.",
    default="call",
    show_default=True,
)
@click.option(
    "--metric",
    "metrics",
    multiple=True,
    metavar="NAME=EXPRESSION",
    help="A figure of your own, as in gflops=flops/kernel_ms/1e6. Repeatable.",
)
@click.option(
    "--trials", type=int, metavar="N", help="Try this many new configs, the untuned one included."
)
@click.option(
    "--time",
    type=float,
    metavar="SECONDS",
    help="End each search after this long. Without --trials, the default is up to 60, or 120 for "
    "a whole program. The untuned kernel and a short final timing always finish.",
)
@shared.memory_option("Try only these ways to move arrays, as in copy,pinned.")
@click.option(
    "--set",
    "values",
    multiple=True,
    metavar="NAME=LIST",
    help="Try only these values of a parameter, as in vec=4,8. It takes memory_in, memory_out and "
    "chunks too. Repeatable.",
)
@shared.sampler_option
@click.option(
    "--timeout",
    type=float,
    default=DEFAULT_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="The deadline for one compile, and for one run.",
)
@shared.seed_option
@click.option(
    "--fresh",
    is_flag=True,
    help="Ignore stored trials. Nothing is deleted, and the stored winner still competes.",
)
@click.option("--exact", is_flag=True, help="For a program: keep every bit of its floats too.")
@programs.disk_option
@shared.cluster_option
@shared.db_option
@click.option("--verbose", is_flag=True, help="Show all figures and notes in the summary.")
@shared.json_option("the keys below")
def search(
    command: tuple[str, ...],
    space: tuple[str, ...],
    device: tuple[str, ...],
    size: tuple[str, ...],
    inputs: tuple[str, ...],
    values: tuple[str, ...],
    verbose: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Make a program, a kernel or a built-in operation faster.

    A search tries many configs (choices of parameter values), checks their results, and stores the
    fastest as its winner. Run it again to go on from there.

    A program is recorded, tuned, and then run a few more times with and without its winners. With
    --space, you can repeat --device, --space and --size, and each combination is searched.

    The untuned kernel always runs, with plain copies. If --set or --memory leaves it out, it wins
    only when nothing else is right.

    \b
    cltune search -- ./app input.dat
    cltune search --device cpu --space convolution --size 1080x1920
    cltune search --space gemm --size m=1..4096,n=1..4096,k=64..65536 --time 300
    cltune search --space my_space.py --objective kernel --trials 200
    cltune search --space gemm --objective energy
    cltune search --device all --space all --time 30
    cltune search --device cpu+gpu --space convolution
    cltune search --cluster tcp://head:8786 --space gemm --size m=512 --size m=4096
    """
    if command or any(map(programs.is_recording, space)):
        programs.search(command, space, device, as_json, verbose, options)
        return
    if not space:
        raise RequestError(
            "Give a program, as in `cltune search -- ./app`, or a space, as in --space convolution."
        )
    shared.refuse_options(("exact", "disk"), "a space")
    del options["exact"], options["disk"]
    options["inputs"] = shared.assignments("--input", inputs)
    options["set"] = shared.assignments("--set", values)
    options["metrics"] = shared.assignments("--metric", options["metrics"])
    lists = (space, device, size)
    many = any(len(given) > 1 or any(map(is_all, given)) for given in lists)
    result: Result | Results
    try:
        if many or options["cluster"] is not None:
            result = tuner.search_many(space, devices=device, sizes=size, progress=True, **options)
        else:
            options |= {"device": next(iter(device), None), "size": next(iter(size), None)}
            result = tuner.search(space[0], progress=True, **options)
    except tuner.Interrupted as interruption:
        if interruption.result:
            _print(interruption.result, as_json, verbose, interrupted=True)
        elif as_json:
            shared.print_json({"best": None, "baseline": None, "trials": {}, "interrupted": True})
        raise
    _print(result, as_json, verbose, interrupted=False)
    if not (as_json or verbose):
        report = shell.cltune("report", db=options["db"])
        click.echo(f"\nFor more, search with --verbose, or run: {report}")
    if isinstance(result, Results) and result.failures:
        total = len(result.failures) + len(result.searches)
        raise CltuneError(
            f"{len(result.failures)} of {total} failed. The first: {result.failures[0].message}"
        )


def _print(result: Result | Results, as_json: bool, verbose: bool, interrupted: bool) -> None:
    if as_json:
        document = _one_json(result) if isinstance(result, Result) else _many_json(result)
        shared.print_json({**document, "interrupted": interrupted})
    else:
        click.echo(result.details() if verbose else result)


def _subject(search: Result | Failure) -> dict[str, Any]:
    device = shared.device_json(search.device)
    return {"space": search.space.name, "device": device, **shared.size_json(search.size)}


def _one_json(result: Result) -> dict[str, Any]:
    document = {
        **_subject(result),
        "objective": result.objective,
        "best": shared.trial_json(result.best),
        "baseline": shared.trial_json(result.baseline),
        "ties": [shared.trial_json(trial) for trial in result.ties],
        "trials": result.counts,
        "direct": None,
        "roofline": None,
        **{name: getattr(result, name) for name in ("resumed", "instances", "seconds", "notes")},
    }
    if result.direct:
        document["direct"] = {**shared.trial_json(result.direct), "gain": result.direct_gain}
    if roof := result.roofline:
        document["roofline"] = {**vars(roof), "share": roof.least_ms / result.best.ms("kernel_ms")}
    if result.front:
        document["front"] = [shared.trial_json(trial) for trial in result.front]
    if result.worth:
        document["worth"] = result.worth
    if result.parts:
        document["parts"] = [_one_json(part) for part in result.parts]
    if result.rule:
        document |= {"rule": asdict(result.rule), "held_out": result.held_out}
    return document


def _many_json(results: Results) -> dict[str, Any]:
    return {
        "searches": [_one_json(result) for result in results.searches],
        "failures": [{**_subject(each), "message": each.message} for each in results.failures],
        "skipped": results.skipped,
        "fastest": results.fastest,
        "notes": results.notes,
    }


@click.command()
@shared.space_option(required=True)
@click.option(
    "--tolerance",
    type=float,
    default=0.1,
    show_default=True,
    metavar="SHARE",
    help="How much slower than stored a winner may be. 0.1 is 10%.",
)
@shared.device_option(help="Only this device. Default: each one that has winners.")
@shared.size_option
@shared.dtype_option()
@_input_option("An array that you tuned with.")
@shared.results_option
@shared.stored_db_option
@shared.json_option(
    "space, ok and winners. Each winner has device, size, dtype, objective, config, status (ok, "
    "slower, wrong or unchecked), message, time_ms, stored_ms, source_changed, driver_changed and"
    " stored_driver"
)
def check(as_json: bool, inputs: tuple[str, ...], **options: Any) -> None:
    """Verify and time the stored winners again.

    It exits with 1 if one is wrong now, or surely slower than stored.

    \b
    cltune check --space convolution
    cltune check --space my_space.py --results tuned/ --tolerance 0.2
    """
    checked = tuner.check(inputs=shared.assignments("--input", inputs), **options)
    if as_json:
        winners = [
            {
                **vars(each),
                "device": shared.device_json(each.device),
                "driver_changed": each.driver_changed,
                **shared.size_json(each.size),
            }
            for each in checked.winners
        ]
        shared.print_json({"space": checked.space, "ok": checked.ok, "winners": winners})
    else:
        click.echo(checked)
    if not checked:
        raise click.exceptions.Exit(1)


@click.command()
@shared.device_option()
@shared.memory_option("Measure only these ways to move arrays, as in copy,pinned.")
@click.option("--quick", is_flag=True, help="Smaller buffers, fewer repeats and fewer shapes.")
@shared.db_option
@shared.json_option("device, figures, advice and seconds")
def probe(as_json: bool, **options: Any) -> None:
    """Measure which memory is zero-copy, and how fast a device is.

    \b
    cltune probe --device apu --quick
    """
    result = tuner.probe(progress=True, **options)
    if as_json:
        measured = {name: getattr(result, name) for name in ("figures", "advice", "seconds")}
        shared.print_json({"device": shared.device_json(result.device), **measured})
    else:
        click.echo(result)
