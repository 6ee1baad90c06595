"""`cltune search`."""

from typing import Any

import click

import tuner
from tuner.cli import shared
from tuner.search.api import DEFAULT_TIMEOUT
from tuner.search.result import Result


@click.command()
@shared.device_option
@shared.space_option
@shared.size_option
@shared.dtype_option
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=FILE.npy", help="Tune on your own array."
)
@click.option(
    "--objective", type=shared.objectives, default="call", show_default=True, help="What is timed."
)
@click.option("--trials", type=int, metavar="N", help="Stop after this many new trials.")
@click.option(
    "--time",
    type=float,
    metavar="SECONDS",
    help="Stop after this long. Default: 60, without --trials.",
)
@click.option("--memory", metavar="LIST", help="Try only these strategies, as in copy,pinned.")
@click.option(
    "--set",
    "values",
    multiple=True,
    metavar="NAME=LIST",
    help="Try only these values, as in vec=4,8.",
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
@click.option("--fresh", is_flag=True, help="Start over. The stored best still enters the run-off.")
@shared.db_option
@shared.json_option
def search(inputs: tuple[str, ...], values: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Find the fastest config of a space on a device, and store it.

    The same search run again goes on from its stored trials.

    \b
    cltune search --device cpu --space convolution --size 1080x1920
    cltune search --space my_space.py --objective kernel --trials 200
    """
    try:
        result = tuner.search(
            inputs=shared.assignments("--input", inputs),
            set=shared.assignments("--set", values),
            progress=True,
            **options,
        )
    except tuner.Interrupted as interruption:
        if interruption.result:
            _print(interruption.result, as_json, interrupted=True)
        elif as_json:
            shared.print_json({"best": None, "baseline": None, "trials": {}, "interrupted": True})
        raise
    _print(result, as_json, interrupted=False)


def _print(result: Result, as_json: bool, interrupted: bool) -> None:
    if not as_json:
        click.echo(result)
        return
    shared.print_json(
        {
            "space": result.space.name,
            "device": shared.device_json(result.device),
            "size": result.size.dims,
            "dtype": result.size.dtype,
            "objective": result.objective,
            "best": shared.trial_json(result.best),
            "baseline": shared.trial_json(result.baseline),
            "ties": [shared.trial_json(trial) for trial in result.ties],
            "trials": result.counts,
            "roofline": result.roofline
            and {
                **vars(result.roofline),
                "share": result.roofline.least_ms / result.best.ms("kernel_ms"),
            },
            "resumed": result.resumed,
            "seconds": result.seconds,
            "notes": result.notes,
            "interrupted": interrupted,
        }
    )
