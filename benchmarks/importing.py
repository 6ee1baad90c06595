"""Time and peak memory of `cltune import`, on generated files of each format.

Entries are laid out as Kernel Tuner writes them: ten parameters, and 32 samples in the JSON.
"""

import argparse
import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

NAMES = [f"parameter_{number}" for number in range(10)]


def entries(count: int) -> Iterator[tuple[dict[str, int], float, str]]:
    rng = random.Random(0)
    samples = json.dumps([rng.random() for _ in range(32)])
    for values in islice(product([1, 2, 16, 128, 512], repeat=len(NAMES)), count):
        yield dict(zip(NAMES, values, strict=True)), rng.uniform(1, 9), samples


def table(count: int) -> Iterator[str]:
    yield ",".join([*NAMES, "time_ms\n"])
    for config, ms, _ in entries(count):
        yield ",".join(map(str, [*config.values(), ms])) + "\n"


def cache(count: int) -> Iterator[str]:
    yield f'{{"tune_params_keys": {json.dumps(NAMES)}, "cache": {{'
    for number, (config, ms, samples) in enumerate(entries(count)):
        yield f'\n"{number}": {json.dumps(config)[:-1]}, "time": {ms}, "times": {samples}}},'


def t4(count: int) -> Iterator[str]:
    yield '{"metadata": {"timeunit": "miliseconds"}, "results": ['
    for number, (config, ms, samples) in enumerate(entries(count)):
        yield (
            f'{"," * bool(number)}{{"configuration": {json.dumps(config)}, '
            f'"times": {{"runtimes": {samples}}}, "invalidity": "correct", "correctness": 1, '
            f'"measurements": [{{"name": "time", "value": {ms}, "unit": ""}}]}}'
        )
    yield "]}"


def run(label: str, file: Path, db: Path) -> None:
    names = ["--space", "kernel", "--device-name", "device"]
    started = time.perf_counter()
    command = [sys.executable, "-m", "tuner", "import", file, *names, "--db", db]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, megabytes = time.perf_counter() - started, usage.ru_maxrss / 1024
    outcome = "refused" if status else "imported"
    print(f"{label:28}{outcome:9}{seconds:7.1f} s{megabytes:7.0f} MB", flush=True)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("counts", type=int, nargs="*", default=[100_000, 1_000_000])
    for count in arguments.parse_args().counts:
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch) / "results"
            for lines in (table, cache, t4):
                with file.open("w") as stream:
                    stream.writelines(lines(count))
                run(f"{count:,} as {lines.__name__}", file, Path(scratch) / lines.__name__)
            run(f"{count:,} as t4, again", file, Path(scratch) / "t4")
            run(f"{count:,} as a database", Path(scratch) / "t4", Path(scratch) / "merged")
    with tempfile.TemporaryDirectory() as scratch:
        (bomb := Path(scratch) / "bomb.gz").write_bytes(gzip.compress(bytes(2**26)) * 160)
        run("10 GiB, gzipped", bomb, Path(scratch) / "db")


if __name__ == "__main__":
    main()
