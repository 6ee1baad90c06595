"""Builds exported headers into a program, and runs it."""

import os
import shlex
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from support import ROOT

from tuner.codegen import c_text
from tuner.opencl.discovery import open_queue

CC, CXX = shlex.split(os.environ.get("CC", "cc")), shlex.split(os.environ.get("CXX", "c++"))
LIBRARY = ["-framework", "OpenCL"] if sys.platform == "darwin" else ["-lOpenCL"]
COMPILERS = {
    "c": [*CC, "-std=c99", "-pedantic"],
    "c++": [*CXX, "-std=c++11", "-pedantic", "-x", "c++"],
    "asan": [*CC, "-std=c99", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
DRIVER = """
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#ifdef _WIN32
#include <windows.h>
#endif
#include <stdio.h>
#include <time.h>
%(includes)s
#include "find_device.h"

#define REQUIRE(holds) if (!(holds)) { fprintf(stderr, "line %%d\\n", __LINE__); exit(1); }
#define RETURNS(wanted, call) { const cl_int returned = (call); \\
    if (returned != (wanted)) { \\
        fprintf(stderr, "line %%d gave %%d\\n", __LINE__, returned); exit(1); } }
#define OK(call) RETURNS(CL_SUCCESS, call)

/* `shift` bytes off an alignment that can be wrapped. */
static inline void *slurp(const char *name, size_t bytes, size_t shift)
{
    char *data = (char *)malloc(bytes + shift) + shift;
    FILE *file = fopen(name, "rb");
    if (fread(data, 1, bytes, file) != bytes)
        abort();
    fclose(file);
    return data;
}

int main(void)
{
    cl_device_id device = find_device(%(device)s);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    %(runs)s
    OK(clReleaseCommandQueue(queue));
    OK(clReleaseContext(context));
    return 0;
}
"""
# The header of this name is called through `enqueue`.
RESIDENT = "resident"


@cache
def names_of(device):
    """The arguments of `find_device`."""
    handle = open_queue(device).device
    return handle.name.strip(), handle.driver_version.strip()


def compiled(folder, language, source, *others, optimized=True):
    if not shutil.which(COMPILERS[language][0]):
        pytest.skip("Set CC and CXX to a compiler such as gcc")
    (folder / "main.c").write_text(source)
    shutil.copy(ROOT / "benchmarks" / "c" / "find_device.h", folder)
    # MSVC has no arrays of variable length.
    command = [*COMPILERS[language], f"-O{int(optimized)}", "-Wall", "-Wextra", "-Wvla", "-Werror"]
    command += ["main.c", *others, "-o", "main.exe", *LIBRARY]
    done = subprocess.run(command, capture_output=True, cwd=folder)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return folder / "main.exe"


def run_in_main(folder, language, device, headers, code, *others, leaks=False):
    """Runs C that has `device`, `context` and `queue`, and returns what it prints."""
    includes = "\n".join(f'#include "{name}.h"' for name in headers)
    names = ", ".join(map(c_text.string, names_of(device)))
    parts = {"includes": includes, "runs": code, "device": names}
    program = compiled(folder, language, DRIVER % parts, *others)
    # The driver and its compiler keep memory until the end.
    (folder / "leaks").write_text("leak:libpocl\nleak:LLVM\nleak:clang\nleak:slurp\n")
    # Without the second option, GCC 12's leak check crashes on the driver's libraries.
    sanitizer = f"detect_leaks={int(leaks)}:intercept_tls_get_addr=0"
    options = {"ASAN_OPTIONS": sanitizer, "LSAN_OPTIONS": "suppressions=leaks"}
    done = subprocess.run(
        [program], cwd=folder, capture_output=True, timeout=200, env={**os.environ, **options}
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode()


def call_of(prefix, buffers, scalars):
    if prefix != RESIDENT:
        return [f"OK({prefix}_run(&state, {', '.join([*(b.name for b in buffers), *scalars])}));"]
    made = "cl_mem {0}_mem = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, {1}, {0}, NULL);"
    read = "OK(clEnqueueReadBuffer(queue, {0}_mem, CL_TRUE, 0, {1}, {0}, 1, &done, NULL));"
    arguments = ", ".join([*(f"{b.name}_mem" for b in buffers), *scalars])
    return [
        *(made.format(b.name, b.nbytes) for b in buffers),
        f"cl_event done; OK({prefix}_enqueue(&state, queue, {arguments}, 0, NULL, &done));",
        *(read.format(b.name, b.nbytes) for b in buffers),
    ]


def run_headers(folder, language, problem, prefixes, rounds, any_size=False):
    """Each header's outputs for each round of arrays and scalars. The second is badly aligned."""
    outputs = [b for b in problem.buffers if b.is_output]
    sizes = [n for x, n in problem.size.dims.items() if x in problem.space.dims or not any_size]
    runs = []
    for number, prefix in enumerate(prefixes):

        def create(sizes, prefix=prefix, context="context" if number else "NULL"):
            return f"{prefix}_create(&state, {context}, device, {', '.join(map(str, sizes))})"

        runs += ["{", f"{prefix}_state state;"]
        runs += [
            f"RETURNS(CL_INVALID_VALUE, {create([0 if any_size else sizes[0] + 1, *sizes[1:]])});"
        ]
        runs += [f"RETURNS(CL_SUCCESS, {create(sizes)});"]
        for turn, arrays in enumerate(rounds):
            runs.append("{")
            for b in problem.buffers:
                arrays.get(b.name, np.full(b.nbytes, 99, np.uint8)).tofile(
                    folder / f"{b.name}{turn}"
                )
                kind, shift = c_text.type_of(b.dtype), (turn == 1) * b.dtype.itemsize
                runs.append(
                    f'{kind} *{b.name} = ({kind} *)slurp("{b.name}{turn}", {b.nbytes}, {shift});'
                )
            scalars = []
            for name, scalar in problem.space.scalars.items():
                value = scalar.converted(arrays.get(name, scalar.value))
                (folder / f"{name}{turn}").write_bytes(value.tobytes())
                kind = c_text.value_type(value.dtype)
                pointer = f'slurp("{name}{turn}", {value.nbytes}, 0)'
                given = f"*({kind} *){pointer}" if kind else pointer
                runs += [f"state.{name} = {given};"] * scalar.optional
                scalars += [given] * (not scalar.optional)
            runs += call_of(prefix, problem.buffers, scalars)
            for out in outputs:
                runs += [f'{{ FILE *file = fopen("{prefix}.{turn}.{out.name}", "wb");']
                runs += [f"fwrite({out.name}, 1, {out.nbytes}, file);", "fclose(file); }"]
            runs.append("}")
        runs += [f"RETURNS(CL_SUCCESS, {prefix}_release(&state));"] * 2 + ["}"]
    run_in_main(folder, language, problem.device, prefixes, "\n".join(runs))

    def results(stem):
        read = [np.fromfile(f"{stem}.{b.name}", b.dtype).reshape(b.shape) for b in outputs]
        return tuple(read) if read[1:] else read[0]

    turns = range(len(rounds))
    return {(x, turn): results(folder / f"{x}.{turn}") for x in prefixes for turn in turns}
