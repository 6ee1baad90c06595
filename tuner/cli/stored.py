"""The commands on stored results: `best`, `export`, `compare`, `report`, `import` and `replay`."""

from dataclasses import asdict
from typing import Any

import click

import tuner
from tuner.cli import programs, shared
from tuner.errors import RequestError
from tuner.runtime.query import found_rows
from tuner.text import counted, milliseconds, wrapped
from tuner.trial import Trial, describe


@click.command()
@shared.device_option()
@shared.space_option(required=True)
@shared.size_option
@shared.dtype_option()
@shared.tuned_objective_option
@shared.exact_option
@shared.results_option
@shared.stored_db_option
@shared.json_option("the fields of tuner.Found")
def best(as_json: bool, **options: Any) -> None:
    """Show the best known config, and where it comes from.

    --device also takes fastest, or the name of a device that only has stored results.

    \b
    cltune best --device cpu --space convolution --size 1080x1920 --json
    """
    found = tuner.best(**options)
    if as_json:
        shared.print_json(shared.found_json(found))
    else:
        shared.print_rows(f"{options['space']} on {found.device}", found_rows(found))


@click.command()
@shared.device_option(
    multiple=True,
    help="As for best. A C header takes several, or all for every stored winner.",
)
@shared.space_option(help="Only --format results can do without.")
@click.option("--size", metavar="SIZE", help=f"{shared.size_help} A C header also takes any.")
@shared.dtype_option("Such as float32. A C header takes several, as in float32,float64.")
@click.option(
    "--include",
    multiple=True,
    metavar="NAME=LIST",
    help="With --size any, a dimension's values, as in filter=3,5 or batch=any.",
)
@shared.tuned_objective_option
@shared.exact_option
@click.option(
    "--format",
    type=click.Choice(["c", "cl", "json", "results", "t4", "csv", "layer"]),
    help="The winner as a C header, a kernel or a plan. All of a device's results. "
    "One search's trials as T4 or CSV. For a recorded program: cl, or a layer's folder. "
    "Default: c, or cl if --out ends in .cl.",
)
@click.option(
    "--config",
    multiple=True,
    metavar="NAME=VALUE",
    help="Check and export this config in place of the stored winner. Repeatable.",
)
@click.option("--name", metavar="PREFIX", help="Starts the header's names. Default: the space's.")
@click.option("--out", type=shared.file, help="The file to write. Default: standard output.")
@shared.results_option
@shared.stored_db_option
@shared.json_option(
    "out or text. For a winner it has notes too, and for one config the fields of tuner.Found"
)
def export(
    as_json: bool,
    out: str | None,
    config: tuple[str, ...],
    include: tuple[str, ...],
    **options: Any,
) -> None:
    """Write a winner as C or OpenCL C, or trials for another tool.

    Several spaces can share a name. Given a space's file, export, compare and report take the
    trials of that space. Given its name, they choose among all results under that name.

    --out must not name one of the command's inputs: the database, a results file, or a file of the
    space. Nor may it name a source file that cltune did not write. Only --format results may
    replace a results file.

    \b
    cltune export --space convolution --size 1080x1920x5 --format c --out convolution.h
    cltune export --space gemm --device all --size any --out gemm.h
    cltune export --space convolution --device cpu --format csv --out trials.csv
    cltune export --space recording --format layer --out tuned
    """
    options["format"] = options["format"] or ("cl" if str(out).endswith(".cl") else "c")
    if programs.is_recording(options["space"]):
        programs.export(out, as_json, options)
        return
    if options["format"] == "layer":
        raise RequestError(
            "The format layer needs a recording. Make one with: cltune capture --out DIR -- ./app"
        )
    options["config"] = shared.assignments("--config", config) or None
    exported = tuner.export(out=out, include=shared.assignments("--include", include), **options)
    found = exported.found
    if as_json:
        place = {"out": out} if out else {"text": exported.text}
        notes = {"notes": exported.notes} if exported.notes else {}
        shared.print_json({**(shared.found_json(found) if found else {}), **notes, **place})
    elif out is None:
        # Print the same bytes that --out would write, whatever the pipe's encoding is.
        click.echo(exported.text.encode(), nl=False)
    elif found:
        shared.print_rows(f"Wrote {out}. {exported.notes[0]}", found_rows(found))
    else:
        click.echo(": ".join(filter(None, [f"Wrote {out}", exported.source])))
        for note in exported.notes:
            click.echo(wrapped(note, "  ", "    "))


_devices_option = shared.device_option(
    multiple=True,
    metavar="NAME",
    help=f"Only this device. {shared.stored_device_help} Repeat it to set the order.",
)
_objective_option = shared.objective_option("Only results that were tuned for this.")
_template_option = click.option(
    "--template",
    metavar="ID",
    help="Only this version of the kernel's source. A comparison names the IDs.",
)


@click.command()
@shared.space_option(help="A space that was searched or imported.")
@_devices_option
@shared.size_option
@shared.dtype_option()
@_objective_option
@_template_option
@click.option("--probe", is_flag=True, help="Compare what `cltune probe` measured.")
@click.option("--measure", is_flag=True, help="Run the other devices' winners here first.")
@shared.memory_option("The only strategies that --measure may run.")
@click.option("--verbose", is_flag=True, help="Show every table, and the results left out.")
@shared.db_option
@shared.json_option("the fields of tuner.Comparison, and dtype beside size")
def compare(as_json: bool, verbose: bool, **options: Any) -> None:
    """Put devices side by side, with their winners and speeds.

    \b
    cltune compare --space convolution
    cltune compare --space gemm --device h100 --device h200 --objective kernel
    cltune compare --space gemm --measure
    cltune compare --probe
    """
    comparison = tuner.compare(**options)
    if as_json:
        size = comparison.size
        stated = {"size": size and size.dims, "dtype": size and size.dtype}
        shared.print_json({**asdict(comparison), **stated})
    else:
        click.echo(comparison.details() if verbose else comparison)


@click.command()
@click.option(
    "--out", default="report.html", show_default=True, type=shared.file, help="The page to write."
)
@shared.space_option(multiple=True, help="A space or a recorded program. Repeatable. Default: all.")
@_devices_option
@shared.size_option
@shared.dtype_option()
@_objective_option
@_template_option
@shared.db_option
@shared.json_option("out, the file that was written")
def report(as_json: bool, **options: Any) -> None:
    """Write one offline HTML page about your searches and devices.

    \b
    cltune report --out report.html
    cltune report --space convolution --device gpu --objective kernel
    """
    options["space"] = programs.with_kernels_of_recordings(options["space"], options["db"])
    out = tuner.report(**options)
    if as_json:
        shared.print_json({"out": str(out)})
    else:
        click.echo(f"Wrote {out}")


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=shared.file)
@click.option("--space", metavar="NAME", help="The name to store another tuner's results under.")
@click.option("--device-name", metavar="NAME", help="For files that name no device.")
@click.option("--size", metavar="SIZE", help="For files that state none, as 4096x4096 or n=512.")
@shared.dtype_option("For files that state none, such as float32.")
@click.option(
    "--from-file-names", is_flag=True, help="Take missing names from SPACE-DEVICE.csv and the like."
)
@shared.db_option
@shared.json_option("new_trials, and files with the fields of tuner.Imported")
def import_(as_json: bool, **options: Any) -> None:
    """Merge results from elsewhere into the database.

    A FILE is a cltune database or results file, T4 results, the JSON of Kernel Tuner, KTT,
    CLBlast or CLTune, or a CSV table of parameters and times. It may be gzipped, or be a zip
    or a tar archive of such files.

    \b
    cltune import laptop.db cache.json.gz
    cltune import a100.csv --space stencil --device-name A100
    cltune import stencil-*.csv --from-file-names
    """
    imported = tuner.import_(**options)
    if as_json:
        files = [vars(each) for each in imported]
        shared.print_json({"files": files, "new_trials": sum(f["new_trials"] for f in files)})
        return
    for each in imported:
        news = [counted(each.new_trials, "trial")]
        if each.new_probes:
            news.append(counted(each.new_probes, "probe"))
        if each.new_rules:
            news.append(counted(each.new_rules, "rule"))
        known = not (each.new_trials or each.new_probes or each.new_rules)
        rows = [
            ("space", ", ".join(each.spaces) or "none"),
            ("device", ", ".join(each.devices) or "none"),
            ("added", "no trials: the database has them all" if known else ", ".join(news)),
            *(("note", note) for note in each.notes),
        ]
        shared.print_rows(f"{each.file}: {each.format}", rows)


@click.command()
@click.argument("file", required=False, type=shared.file)
@shared.space_option(metavar="NAME", help="Which space, of several or in the database.")
@shared.device_option(metavar="NAME", help=f"Which device. {shared.stored_device_help}")
@shared.size_option
@shared.dtype_option()
@shared.tuned_objective_option
@click.option(
    "--trials",
    type=int,
    default=100,
    show_default=True,
    metavar="N",
    help="How many configs to try.",
)
@click.option(
    "--workers",
    type=int,
    default=1,
    show_default=True,
    metavar="N",
    help="How many trials are in flight at once, as on a GPU. The first to start ends first.",
)
@shared.seed_option
@shared.sampler_option
@click.option(
    "--history",
    multiple=True,
    metavar="FILE",
    type=shared.file,
    help="Results of the same space from another device. Repeatable.",
)
@shared.stored_db_option
@shared.json_option(
    "configs in the order tried, their times_ms (null for a failure), best and optimum"
)
def replay(as_json: bool, **options: Any) -> None:
    """Run the search against recorded results, with no device.

    FILE is anything that the import command reads. Without it, the database is replayed. Only
    the recorded configs can be tried.

    \b
    cltune replay a100.csv --trials 50 --seed 1 --history a4000.csv
    cltune replay --space convolution --device h100 --objective kernel
    """
    result = tuner.replay(**options)
    found = min(result.trials, key=Trial.ms)
    if as_json:
        shared.print_json(
            {
                "times_ms": result.times_ms,
                "configs": [trial.config for trial in result.trials],
                "best": shared.trial_json(found) if found.right else None,
                "optimum": shared.trial_json(result.optimum),
            }
        )
        return
    count = len(result.trials)
    marks = [*(mark for mark in (10, 25, 50, 100) if mark < count), count]
    rows = [
        ("trials", f"{count}, of which {result.times_ms.count(None)} failed"),
        ("best", _time_and_config(found) if found.right else "none"),
        ("optimum", _time_and_config(result.optimum)),
        ("reached", ", ".join(f"{result.share(mark):.1%} after {mark}" for mark in marks)),
    ]
    shared.print_rows(result.source, rows)


def _time_and_config(trial: Trial) -> str:
    return f"{milliseconds(trial.ms())}: {describe(trial.config)}"
