"""Builds exported headers into a program, and runs it."""

import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tuner.codegen import c_text

CC, CXX = shlex.split(os.environ.get("CC", "cc")), shlex.split(os.environ.get("CXX", "c++"))
LIBRARY = ["-framework", "OpenCL"] if sys.platform == "darwin" else ["-lOpenCL"]
COMPILERS = {
    "c": [*CC, "-std=c99", "-pedantic"],
    "c++": [*CXX, "-std=c++11", "-pedantic", "-x", "c++"],
    "asan": [*CC, "-std=c99", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
}
DRIVER = """
#ifdef _WIN32
#include <windows.h>
#endif
#include <stdio.h>
%(includes)s

#define REQUIRE(holds) if (!(holds)) { fprintf(stderr, "line %%d\\n", __LINE__); return 1; }
#define RETURNS(wanted, call) { const cl_int returned = (call); \\
    if (returned != (wanted)) { \\
        fprintf(stderr, "line %%d gave %%d\\n", __LINE__, returned); return 1; } }

/* `shift` bytes off an alignment that can be wrapped. */
static void *slurp(const char *name, size_t bytes, size_t shift)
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
    cl_platform_id platforms[16];
    cl_device_id devices[16];
    REQUIRE(clGetPlatformIDs(16, platforms, NULL) == CL_SUCCESS);
    REQUIRE(!clGetDeviceIDs(platforms[%(platform)d], CL_DEVICE_TYPE_ALL, 16, devices, NULL));
    cl_device_id device = devices[%(index)d];
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    %(runs)s
    REQUIRE(clReleaseContext(context) == CL_SUCCESS);
    return 0;
}
"""


def compiled(folder, language, source, *others, optimized=True):
    if not shutil.which(COMPILERS[language][0]):
        pytest.skip("Set CC and CXX to a compiler such as gcc")
    (folder / "main.c").write_text(source)
    # MSVC has no arrays of variable length.
    command = [*COMPILERS[language], f"-O{int(optimized)}", "-Wall", "-Wextra", "-Wvla", "-Werror"]
    done = subprocess.run(
        [*command, "main.c", *others, "-o", "main.exe", *LIBRARY], capture_output=True, cwd=folder
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return folder / "main.exe"


def run_headers(folder, language, problem, prefixes, rounds):
    """Each header's outputs for each round of arrays and scalars. The second is badly aligned."""
    outputs = [b for b in problem.buffers if b.is_output]
    sizes = list(problem.size.dims.values())
    runs = []
    for number, prefix in enumerate(prefixes):

        def create(sizes, prefix=prefix, context="context" if number else "NULL"):
            return f"{prefix}_create(&state, {context}, device, {', '.join(map(str, sizes))})"

        runs += ["{", f"{prefix}_state state;"]
        runs += [f"RETURNS(CL_INVALID_VALUE, {create([sizes[0] + 1, *sizes[1:]])});"]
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
            arguments = [b.name for b in problem.buffers]
            for name, scalar in problem.space.scalars.items():
                value = scalar.converted(arrays.get(name, scalar.value))
                (folder / f"{name}{turn}").write_bytes(value.tobytes())
                kind = c_text.value_type(value.dtype)
                pointer = f'slurp("{name}{turn}", {value.nbytes}, 0)'
                arguments.append(f"*({kind} *){pointer}" if kind else pointer)
            runs += [f"RETURNS(CL_SUCCESS, {prefix}_run(&state, {', '.join(arguments)}));"]
            for out in outputs:
                runs += [f'{{ FILE *file = fopen("{prefix}.{turn}.{out.name}", "wb");']
                runs += [f"fwrite({out.name}, 1, {out.nbytes}, file);", "fclose(file); }"]
            runs.append("}")
        runs += [f"RETURNS(CL_SUCCESS, {prefix}_release(&state));"] * 2 + ["}"]
    platform, index = problem.device.position
    includes = "\n".join(f'#include "{prefix}.h"' for prefix in prefixes)
    parts = {"includes": includes, "runs": "\n".join(runs), "platform": platform, "index": index}
    subprocess.run(
        [compiled(folder, language, DRIVER % parts)], cwd=folder, check=True, timeout=200
    )

    def results(stem):
        read = [np.fromfile(f"{stem}.{b.name}", b.dtype).reshape(b.shape) for b in outputs]
        return tuple(read) if read[1:] else read[0]

    turns = range(len(rounds))
    return {(x, turn): results(folder / f"{x}.{turn}") for x in prefixes for turn in turns}
