"""`cltune replay`."""

from typing import Any

import click

import tuner
from tuner.cli import shared
from tuner.text import milliseconds
from tuner.trial import Trial, describe


@click.command()
@click.argument("file", required=False, type=shared.file)
@shared.space_option(metavar="NAME", help="Which space, of several or in the database.")
@shared.device_option(metavar="NAME", help=f"Which device. {shared.stored_device_help}")
@shared.size_option
@shared.dtype_option
@shared.tuned_objective_option
@click.option(
    "--trials",
    type=int,
    default=100,
    show_default=True,
    metavar="N",
    help="How many configs to try.",
)
@shared.seed_option
@shared.sampler_option
@click.option(
    "--history",
    multiple=True,
    metavar="FILE",
    type=shared.file,
    help="Results of the same space from another device.",
)
@shared.db_option
@shared.json_option
def replay(as_json: bool, **options: Any) -> None:
    """Run the search against recorded results, with no device.

    FILE is anything that `cltune import` reads. Without it, the database is replayed.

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
        (
            "best",
            f"{milliseconds(found.ms())}: {describe(found.config)}" if found.right else "none",
        ),
        ("optimum", f"{milliseconds(result.optimum.ms())}: {describe(result.optimum.config)}"),
        ("reached", ", ".join(f"{result.share(mark):.1%} after {mark}" for mark in marks)),
    ]
    tried = ("trials", f"{count}, of which {result.times_ms.count(None)} failed")
    shared.print_rows(result.source, [tried, *rows])
