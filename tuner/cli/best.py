"""`cltune best`."""

from typing import Any

import click

import tuner
from tuner.cli import shared


@click.command()
@shared.device_option()
@shared.space_option(required=True)
@shared.size_option
@shared.dtype_option
@shared.tuned_objective_option
@shared.exact_option
@shared.db_option
@shared.json_option
def best(as_json: bool, **options: Any) -> None:
    """Show the best known config, and where it comes from.

    \b
    cltune best --device cpu --space convolution --size 1080x1920 --json
    """
    found = tuner.best(**options)
    if as_json:
        shared.print_json(shared.found_json(found))
    else:
        shared.print_rows(f"{options['space']} on {found.device}", shared.found_rows(found))
