"""Which rewrites real kernels are offered, and whether the driver builds each of them.

    apt-get download darktable
    dpkg-deb --extract darktable*.deb corpus
    python benchmarks/rewriter.py corpus

Each kernel gets a grid of any size, with as many axes as it asks about, in groups of 16 on a side.
Each offered rewrite is built alone, and so is the first config that a search would try.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pycparser import c_ast

import tuner
from tuner.clc.inference import TreeTypes
from tuner.clc.reading import read
from tuner.clc.tree import arguments_of, called_name, find, kernels_of, parameters_of
from tuner.clc.types import Opaque, Pointer
from tuner.errors import CltuneError
from tuner.measure.health import choose
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import build
from tuner.rewriting.rewrites import REWRITES
from tuner.space.problem import Problem
from tuner.space.source import Source
from tuner.trial import Config

GROUP = {"local_x": 16, "local_y": 4, "local_z": 1}
# One config for each rewrite. What a kernel lacks of it is left out.
CONFIGS: dict[str, Config] = {
    "local_size": GROUP,
    "merge": {"merge_x": 2, "strided_x": True, "merge_y": 2},
    "vector": {"vector": 8},
    "vector_loop": {"vector_loop": 8},
    "swap_axes": {"swap_axes": "xy"},
    "split_sum": {**GROUP, "split_sum": 4},
    "local_memory": {**GROUP, "local_tile": 16},
    "clamp_edges": {"merge_x": 2, "clamp_edges": True},
    "restrict": {"restrict": True},
    "constant_sizes": {"constant_sizes": True},
    "private_sum": {"private_sum": True},
    "unroll": {"unroll": 4},
}


def spaces_of(path: Path) -> Iterator[tuner.Space]:
    tree = read(Source(path, (), ()).render({}, {}))
    types = TreeTypes(tree)
    for name, kernel in kernels_of(tree).items():
        calls = (x for x in find(kernel, c_ast.FuncCall) if called_name(x).endswith("_id"))
        rank = 1 + max((types.value(arguments_of(x)[0]) or 0 for x in calls), default=0)
        buffers = [tuner.Buffer("result", "out", ["n"])]
        args: list[Any] = []
        for at, own in enumerate(map(types.of, parameters_of(kernel))):
            if isinstance(own, Pointer) and "local" in own.qualifiers:
                args.append(tuner.Local(1024))
            elif isinstance(own, Pointer) or (isinstance(own, Opaque) and "image" in own.name):
                buffers.append(tuner.Buffer(f"buffer{at}", "in", ["n"]))
                args.append(f"buffer{at}")
            else:
                args.append("int32(64)")
        grid, group = ["n"] * rank, [16, 16, 1][:rank]
        launch = tuner.Launch(name, args=args, global_size=grid, local_size=group)
        yield tuner.Space(name, source=path, dims={"n": 1000}, buffers=buffers, launches=[launch])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--device")
    parser.add_argument("--part", default="0/1", help="as in 0/2, for every other file")
    arguments = parser.parse_args()
    device, counts = choose(arguments.device), Counter[str]()
    context = open_queue(device).context
    first, step = map(int, arguments.part.split("/"))
    for path in sorted(arguments.corpus.glob("usr/share/darktable/kernels/*.cl"))[first::step]:
        for space in spaces_of(path):
            problem = Problem(space, space.size(), device, "kernel")
            offered = [x for x in CONFIGS if not space.params.keys().isdisjoint(REWRITES[x])]
            counts.update(["kernels", *offered])
            counts["more than a local size"] += bool({*offered} - {"local_size"})
            counts["merged or vectorised"] += bool({*offered} & {"merge", "vector"})
            needed = {"private_sum": True} if "private_sum" in offered else {}
            configs = [problem.adapted({**needed, **CONFIGS[name]}) for name in offered]
            for config in [*configs, *problem.openings[:1]]:
                if config is None:
                    counts["infeasible"] += 1
                    continue
                plan = problem.plan(config)
                try:
                    build(context, plan.source, plan.options)
                    counts["variants built"] += 1
                except CltuneError as error:
                    counts["variants refused"] += 1
                    print(f"{path.name}, {space.name}, {config}: {error}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
