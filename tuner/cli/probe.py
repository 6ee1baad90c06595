"""`cltune probe`."""

from typing import Any

import click

import tuner
from tuner.cli import shared


@click.command()
@shared.device_option()
@shared.memory_option("Measure only these strategies, as in copy,pinned.")
@click.option("--quick", is_flag=True, help="Smaller buffers, fewer repeats and fewer shapes.")
@shared.db_option
@shared.json_option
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
