"""`cltune import`."""

from typing import Any

import click

import tuner
from tuner.cli import shared
from tuner.text import counted


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...", type=shared.file)
@click.option("--space", metavar="NAME", help="The name to store another tuner's results under.")
@click.option("--device-name", metavar="NAME", help="For files that name no device.")
@click.option("--size", metavar="SIZE", help="For files that state none, as 4096x4096 or n=512.")
@click.option("--dtype", metavar="TYPE", help="For files that state none, such as float32.")
@click.option(
    "--from-file-names", is_flag=True, help="Take missing names from SPACE-DEVICE.csv and the like."
)
@shared.db_option
@shared.json_option
def import_(as_json: bool, **options: Any) -> None:
    """Merge results from elsewhere into the database.

    A FILE is a cltune database or results file, a Kernel Tuner cache, T4 results, CLBlast's or
    CLTune's JSON, or a CSV table of parameters and times. It may be gzipped.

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
        news = [
            counted(each.new_trials, "trial"),
            *[counted(each.new_probes, "probe")] * bool(each.new_probes),
        ]
        known = not (each.new_trials or each.new_probes)
        rows = [
            ("space", ", ".join(each.spaces) or "none"),
            ("device", ", ".join(each.devices) or "none"),
            ("added", "no trials: the database has them all" if known else ", ".join(news)),
            *(("note", note) for note in each.notes),
        ]
        shared.print_rows(f"{each.file}: {each.format}", rows)
