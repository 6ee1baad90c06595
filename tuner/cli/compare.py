"""`cltune compare` and `cltune report`."""

from dataclasses import asdict
from typing import Any

import click

import tuner
from tuner.cli import shared

_devices_option = shared.device_option(
    multiple=True,
    metavar="NAME",
    help=f"Only this device. {shared.stored_device_help} Repeat it to set the order.",
)
_objective_option = click.option(
    "--objective", type=shared.objectives, help="Default: the one that most devices have."
)
_template_option = click.option(
    "--template", metavar="ID", help="Another version of the source, as listed under Left out."
)


@click.command()
@shared.space_option(help="A space that was searched or imported.")
@_devices_option
@shared.size_option
@shared.dtype_option
@_objective_option
@_template_option
@click.option("--probe", is_flag=True, help="Show the probes' memory tables side by side.")
@click.option("--measure", is_flag=True, help="First time the others' winners on the devices here.")
@shared.memory_option("The only strategies that --measure may run.")
@shared.db_option
@shared.json_option
def compare(as_json: bool, **options: Any) -> None:
    """Put devices' optima side by side, with their portability.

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
        click.echo(comparison)


@click.command()
@click.option(
    "--out", default="report.html", show_default=True, type=shared.file, help="The page to write."
)
@shared.space_option(multiple=True, help="It can be repeated. Default: all.")
@_devices_option
@shared.size_option
@shared.dtype_option
@_objective_option
@_template_option
@shared.db_option
@shared.json_option
def report(as_json: bool, **options: Any) -> None:
    """Write comparisons and plots as one offline HTML page.

    \b
    cltune report --out report.html
    cltune report --space convolution --device gpu --objective kernel
    """
    out = tuner.report(**options)
    if as_json:
        shared.print_json({"out": str(out)})
    else:
        click.echo(f"Wrote {out}")
