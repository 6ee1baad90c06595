"""How many real kernels the reader parses and prints, so that the driver builds the printed source.

    apt-get download darktable piglit mandelbulber2-data
    for package in *.deb; do dpkg-deb --extract $package corpus; done
    python benchmarks/reader.py corpus

A program counts only if the driver builds it as it is.
"""

import argparse
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pycparser import c_ast

from tuner.clc.inference import TreeTypes
from tuner.clc.printing import printed
from tuner.clc.reading import read
from tuner.clc.tree import find
from tuner.clc.types import UNKNOWN
from tuner.errors import CltuneError
from tuner.measure.driver_queries import compiler_macros
from tuner.measure.health import choose
from tuner.opencl.discovery import open_queue
from tuner.opencl.program import build
from tuner.space.source import Source

EXPRESSIONS = (c_ast.BinaryOp, c_ast.UnaryOp, c_ast.FuncCall, c_ast.ArrayRef, c_ast.StructRef)
# Mandelbulber joins these files into one program, with a formula after the headers.
HEADERS = [
    *("defines_cl.h", "opencl_typedefs.h", "opencl_algebra.h", "common_params_cl.hpp"),
    *("image_adjustments_cl.h", "fractal_cl.h", "fractparams_cl.hpp", "fractal_sequence_cl.h"),
    *("fractal_coloring_cl.hpp", "texture_enums_cl.h", "material_cl.h", "object_type_cl.h"),
    *("object_data_cl.h", "primitives_cl.h", "shader_input_data_cl.h", "input_data_structures.h"),
    *("render_data_cl.h", "mesh_export_data_cl.h", "dof_cl.h", "ssao_cl.h"),
]
SHARED = [
    "basic_foldings",
    "compute_fractal",
    "calculate_distance",
    "normal_vector",
    "projection_3d",
]
SETTINGS = ["-cl-single-precision-constant", "-DOPENCL_KERNEL_CODE", "-DPERSP_THREE_POINT"]
SETTINGS += ["-DANALYTIC_DE", "-DANALYTIC_LOG_DE"]


class Program(NamedTuple):
    name: str
    text: str
    options: Sequence[str]


def darktable(root: Path) -> Iterator[Program]:
    for path in sorted(root.glob("usr/share/darktable/kernels/*.cl")):
        yield Program(path.name, Source(path, (), ()).render({}, {}), ())


def piglit(root: Path) -> Iterator[Program]:
    for path in sorted(root.glob("usr/lib/*/piglit/*tests/cl/**/*.cl")):
        stated = re.search(r"^\s*build_options\s*:(.*)", path.read_text(errors="replace"), re.M)
        options = shlex.split(stated[1], comments=True) if stated else []
        yield Program(path.name, Source(path, (), options).render({}, {}), options)


def mandelbulber(root: Path) -> Iterator[Program]:
    """Each formula in the fast engine, and each other engine that needs no shaders."""
    home = root / "usr/share/mandelbulber2"
    if not home.exists():
        return

    def program(name: str, formulas: list[Path], engines: list[str]) -> Program:
        files = [*HEADERS, *formulas, *(f"engines/{each}.cl" for each in engines)]
        text = "\n".join((home / "opencl" / each).read_text() for each in files)
        used = [re.search(r"REAL4 (\w+)\(", each.read_text()) for each in formulas]
        options = [*SETTINGS, *(f"-DFORMULA_ITER_0={each[1]}" for each in used if each)]
        return Program(name, text, options)

    for path in sorted(home.resolve().glob("formula/opencl/*.cl")):
        yield program(path.name, [path], [*SHARED, "fast_engine"])
    for engine in ("dof_phase1", "dof_phase2", "ssao", "test_engine"):
        yield program(engine, [], [engine])
    yield program("slicer_engine", [], [*SHARED, "slicer_engine"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = choose(arguments.device)
    context = open_queue(device).context
    for package in (darktable, piglit, mandelbulber):
        counts: Counter[str] = Counter()
        for name, text, options in package(arguments.corpus):
            try:
                kernels = {*build(context, text, options)}
            except CltuneError:
                counts["programs that the driver refuses"] += 1
                continue
            counts.update(programs=1, kernels=len(kernels))
            try:
                macros = compiler_macros(device, text)
                started = time.perf_counter()
                tree = read(text, options, macros)
                counts["ms of reading"] += round(1000 * (time.perf_counter() - started))
                again = build(context, printed(tree), [x for x in options if x.startswith("-cl-")])
            except CltuneError as error:
                print(f"{name}: {error}", flush=True)
                continue
            counts["programs read"] += 1
            counts["kernels read"] += len(kernels & {*again})
            types = [*map(TreeTypes(tree).of, find(tree, *EXPRESSIONS))]
            counts.update(expressions=len(types), untyped=types.count(UNKNOWN))
        print(package.__name__, dict(counts), flush=True)


if __name__ == "__main__":
    main()
