"""`cltune best`."""

from typing import Any

import click

import tuner
from tuner.cli import shared
from tuner.search.summary import milliseconds
from tuner.trial import describe


@click.command()
@shared.device_option
@shared.space_option
@shared.size_option
@shared.dtype_option
@click.option(
    "--objective", type=shared.objectives, help="Default: the first of these that is tuned."
)
@shared.db_option
@shared.json_option
def best(as_json: bool, **options: Any) -> None:
    """Show the stored winner for a device and a size.

    \b
    cltune best --device cpu --space convolution --size 1080x1920 --json
    """
    found = tuner.best(**options)
    if as_json:
        size = {"size": found.size.dims, "dtype": found.size.dtype}
        shared.print_json({**vars(found), "device": shared.device_json(found.device), **size})
        return
    rows = [
        ("config", describe(found.config)),
        ("match", found.match),
        ("tuned for", f"{found.size}, objective {found.objective}"),
        ("time there", f"{milliseconds(found.time_ms)}, kernel {milliseconds(found.kernel_ms)}"),
    ]
    shared.print_rows(f"{options['space']} on {found.device}", rows)
