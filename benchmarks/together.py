"""Tunes every device in one command, and then times each winner again with nothing beside it."""

import statistics

from common import empty_database, parser, retime

import tuner


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--memory")
    arguments.add_argument("--objective", default="call")
    arguments.set_defaults(device="all")
    options = arguments.parse_args()
    shared = {name: getattr(options, name) for name in ("memory", "objective", "trials", "seed")}
    results = tuner.search_many(
        "convolution", devices=options.device, sizes=options.size, db=empty_database(), **shared
    )
    print(results, end="\n\n")
    for result in results.searches:
        alone = [retime(result, [result.best.config], seconds=1)[0].ms() for _ in range(3)]
        print(
            f"{result.device}: {result.best.ms():.4g} ms in the search. Alone, in three new "
            f"processes: {', '.join(f'{ms:.4g}' for ms in alone)}. "
            f"Over their median: {result.best.ms() / statistics.median(alone):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
