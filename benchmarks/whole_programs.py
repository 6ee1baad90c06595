"""What `cltune search -- PROGRAM` gains for unmodified programs, and what `cltune run` costs.

    python benchmarks/whole_programs.py [--gpu] [--time 120] [NAME ...]

The programs are in benchmarks/programs/. Each is searched with an empty database. The gains are
those that the search reports, from its runs with and without the winners. Then each program runs
as it is and under `cltune run`, and the outputs are compared. The five C programs also run at other
sizes, and with aliased buffers. `overhead` measures what `run` adds to a launch and to a start.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).parent.absolute() / "programs"
CLTUNE = [sys.executable, "-P", "-m", "tuner"]
# The type of each one's output, and its size on a CPU and on a GPU.
OWN = {
    "network": ("f4", 512, 2048),
    "edges": ("u1", 1920, 3840),
    "poisson": ("f4", 1000, 4000),
    "bodies": ("f4", 4096, 32768),
    "clusters": ("i4", 50_000, 1_000_000),
}
FILTERS = {
    "unsharp": "unsharp_opencl=lx=7:ly=7:cx=5:cy=5",
    "avgblur": "avgblur_opencl=sizeX=7",
    "sobel": "sobel_opencl",
}
OTHERS = (*(f"ffmpeg-{name}" for name in FILTERS), "opencv", "clpeak", "clblast", "pyopencl")
OUT = "out.bin"


def built(name: str, *libraries: str) -> str:
    subprocess.run(
        ["cc", "-O2", "-g", FOLDER / f"{name}.c", "-o", name, *libraries, "-lOpenCL"], check=True
    )
    return f"./{name}"


def other_command(name: str, gpu: bool) -> tuple[list[str], str]:
    """The command, and the type of its output."""
    if name.startswith("ffmpeg"):
        chain = f"format=yuv420p,hwupload,{FILTERS[name[7:]]},hwdownload,format=yuv420p"
        words = "-y -v error -init_hw_device opencl=ocl:0.0 -filter_hw_device ocl -f lavfi"
        source = "testsrc2=size=640x360:rate=25:duration=0.8"
        return ["ffmpeg", *words.split(), "-i", source, "-vf", chain, "-f", "rawvideo", OUT], "u1"
    if name == "clpeak":
        return ["clpeak", "-p", "0", "-d", "0", "--global-bandwidth", "--compute-sp"], ""
    if name == "clblast":
        return [built("blas", "-lclblast"), "2048" if gpu else "512", OUT], "f4"
    script, dtype = ("opencv.py", "u1") if name == "opencv" else ("life.py", "i4")
    return [sys.executable, str(FOLDER / script), OUT], dtype


def searched(command: list[str], arguments: argparse.Namespace) -> Any:
    options = ["--time", str(arguments.time), "--json"]
    if arguments.gpu:
        options += ["--memory", "copy,map,pinned,alloc_host,use_host"]
    done = subprocess.run(
        [*CLTUNE, "search", *options, "--", *command], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def difference(command: list[str], dtype: str) -> str:
    """Exits if integers differ at all, or floats by over 1e-4 of the largest one."""
    outputs = []
    for start in ([], [*CLTUNE, "run", "--verbose", "--"]):
        Path(OUT).unlink(missing_ok=True)
        done = subprocess.run([*start, *command], capture_output=True, text=True, check=True)
        outputs.append(np.fromfile(OUT, dtype) if dtype else np.zeros(0))
    plain, tuned = outputs
    ran = f"{done.stderr.count('.cl runs')} winners ran"
    if plain.tobytes() == tuned.tobytes():
        return f"{'same bits' if dtype else 'no output to compare'}, {ran}"
    apart = np.abs(plain - tuned).max() / np.abs(plain).max()
    if dtype != "f4" or not apart < 1e-4:
        sys.exit(f"{command} gives another result under `cltune run`")
    return f"within {apart:.0e}, {ran}"


def gains(name: str, found: Any) -> tuple[float, float]:
    """Prints what a search found. Returns the gains of the kernels and of the whole program."""
    ways = found["both_ways"] or {"kernels": (1, 1), "program": (1, 1)}
    kernels, program = (ways[part][0] / ways[part][1] for part in ("kernels", "program"))
    print(
        f"{name}: kernels {kernels:.2f}x, program {program:.2f}x {ways['program']} {found['notes']}"
    )
    for each in found["kernels"]:
        outcome = f"{each['gain']:.2f}x" if each["gain"] else each["left_alone"]
        print(f"    {each['kernel']} {each['global_size']} {each['share']:.1%}: {outcome}")
    for each in found["buffers"]:
        ms = ", ".join(f"{strategy} {x:.3g}" for strategy, x in each["ms"].items())
        print(
            f"    {each['argument']}: applied {each['applied']}, advised {each['advised']} ({ms})"
        )
    return kernels, program


def overhead(arguments: argparse.Namespace) -> None:
    """Medians of the differences between runs that were made in turn."""

    def output_and_seconds(command: list[str]) -> tuple[str, float]:
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        return done.stdout, time.perf_counter() - started

    launches = [built("launches"), "1048576" if arguments.gpu else "16384", OUT]
    assert searched(launches, arguments)["kernels"][0]["gain"], "The kernel needs a winner"
    run = [*CLTUNE, "run", "--"]
    pairs = [[float(output_and_seconds([*x, *launches])[0]) for x in ([], run)] for _ in range(15)]
    added = statistics.median(tuned - plain for plain, tuned in pairs)
    print(f"a launch: {added:+.2f} us, on {statistics.median(x for x, _ in pairs):.2f} us")

    # Tuned and run at a tiny size, so that the program is nearly all start.
    edges = [built("edges"), "256", OUT]
    searched(edges, arguments)
    print(f"    edges at 256: {difference(edges, 'u1')}")
    pairs = [[output_and_seconds([*x, *edges])[1] for x in ([], run)] for _ in range(15)]
    added = statistics.median(tuned - plain for plain, tuned in pairs)
    print(f"a start: {added:+.3f} s, on {statistics.median(x for x, _ in pairs):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*OWN, *OTHERS, "overhead"])
    parser.add_argument("--gpu", action="store_true", help="Use the sizes for a GPU.")
    parser.add_argument("--time", type=float, default=120)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    own = []
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["CLTUNE_DB"] = f"{folder}/results.db"
            if name == "overhead":
                overhead(arguments)
            elif name in OTHERS:
                command, dtype = other_command(name, arguments.gpu)
                gains(name, searched(command, arguments))
                print(f"    output: {difference(command, dtype)}")
            else:
                dtype, size = OWN[name][0], OWN[name][2 if arguments.gpu else 1]
                program = built(name)
                own.append(gains(name, searched([program, str(size), OUT], arguments)))
                for other in (size, size * 5 // 4 + 1, size * 2 // 3 + 3, 37):
                    for alias in ([], ["alias"]):
                        found = difference([program, str(other), OUT, *alias], dtype)
                        print(f"    at {other} {' '.join(alias)}: {found}")
            os.chdir(FOLDER)
    if own:
        kernels, programs = map(statistics.geometric_mean, zip(*own, strict=True))
        print(f"{len(own)} programs: kernels {kernels:.2f}x, whole programs {programs:.2f}x")


if __name__ == "__main__":
    main()
