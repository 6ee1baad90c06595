"""`cltune export`."""

from typing import Any

import click

import tuner
from tuner.cli import shared


@click.command()
@shared.device_option()
@shared.space_option(help="Only --format results can do without.")
@shared.size_option
@shared.dtype_option
@shared.tuned_objective_option
@shared.exact_option
@click.option(
    "--format",
    default="c",
    show_default=True,
    type=click.Choice(["c", "cl", "json", "results", "t4", "csv"]),
    help="The winner as a C header, a kernel or a plan. All of a device's results. "
    "One search's trials as T4 or CSV.",
)
@click.option("--name", metavar="PREFIX", help="Starts the header's names. Default: the space's.")
@click.option("--out", type=shared.file, help="The file to write. Default: standard output.")
@shared.db_option
@shared.json_option
def export(as_json: bool, out: str | None, **options: Any) -> None:
    """Write a winner as C, or trials for another tool.

    \b
    cltune export --space convolution --size 1080x1920x5 --format c --out convolution.h
    cltune export --space convolution --device cpu --format csv --out trials.csv
    """
    exported = tuner.export(out=out, **options)
    found = exported.found
    if as_json:
        place = {"out": out} if out else {"text": exported.text}
        shared.print_json({**(shared.found_json(found) if found else {}), **place})
    elif out is None:
        # The bytes that --out would write, whatever the encoding of the pipe.
        click.echo(exported.text.encode(), nl=False)
    elif found:
        shared.print_rows(f"Wrote {out}", shared.found_rows(found))
    else:
        click.echo(": ".join(filter(None, [f"Wrote {out}", exported.source])))
