"""Checks gemm's matrix families. A device without the instructions runs a plain stand-in for them.

So all but NVIDIA's own piece of the template is tested anywhere. As a script, Oclgrind watches it.
"""

import sys
from dataclasses import replace

import numpy as np
from operations import as_kind, is_right, problem_of, random_inputs

from tuner.hardware.device import ABSENT
from tuner.opencl.discovery import list_devices, open_queue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner

KINDS = [("mma", "float16"), ("wgmma", "float16"), ("mma", "float64")]
STAND_IN = """
void start_copy(__local uchar *to, __global const stored *from, bool is_inside)
{
    *(__local uint4 *)to = is_inside ? *(__global const uint4 *)from : (uint4)0;
}
void end_copies(void) {}
void wait_for_copies(void) {}
void wait_for_product(sums_t sums) {}
void put_half_fragment(__local real *to, uint pitch, const real sum[4], int lower, uint lane)
{
    for (int e = 0; e < 2; e++)
        to[lane / 4 * pitch + lane % 4 * 2 + e] = sum[2 * lower + e];
}
void start_product(sums_t sums, __local const uchar *a, __local const uchar *b,
                   uint row, uint column, uint lane)
{
    for (int i = 0; i < FRAGMENTS_M; i++)
        for (int j = 0; j < FRAGMENTS_N; j++)
            for (int e = 0; e < 4; e++) {
                const uint y = row + i * 16 * WARPS_M + e / 2 * 8 + lane / 4;
                const uint x = column + j * 8 + lane % 4 * 2 + e % 2;
                for (int step = 0; step < DEPTH; step++)
                    sums[i][j][e] += AT(a + IN_A(y, step)) * AT(b + IN_B(x, step));
            }
}
"""
READERS = {
    "float16": "#define AT(byte) vload_half(0, (__local const half *)(byte))",
    "float64": "#define AT(byte) *(__local const double *)(byte)",
}


def as_nvidia(device, capability=90):
    """It is absent, so no test kernel runs, and its word counts."""
    architecture = f"Some sm_{capability}"
    gpu = replace(as_kind(device, "dgpu"), local_memory=min(device.local_memory, 49152))
    return replace(gpu, architecture=architecture, index=ABSENT)


def with_the_stand_in(source, dtype):
    start, stop = source.index("#define ADDRESS"), source.index("// Starts to copy a tile of a")
    return source[:start] + READERS[dtype] + STAND_IN + source[stop:]


def random_size(rng, longest):
    def length(most):
        value = int(np.exp(rng.uniform(0, np.log(most + 1))))
        return value if rng.random() < 0.5 else -(-value // 8) * 8

    size = {"m": length(longest), "n": length(longest), "k": length(3 * longest)}
    size |= {f"{side}_transposed": int(rng.random() < 0.5) for side in "ab"}
    if rng.random() < 0.3:
        size |= {"batch": 4, str(rng.choice(["a_repeats", "b_repeats"])): int(rng.choice([2, 4]))}
    return size


def check_random_products(device, queue, seed, count, longest, **values):
    rng, is_real = np.random.default_rng(seed), device.compute_capability == 90
    for number in range(count):
        family, dtype = KINDS[number % 3]
        size = random_size(rng, longest)
        problem = problem_of("gemm", device if is_real else as_nvidia(device), size, dtype)
        chosen = {"family": family, "split_k": [1, 16] if number % 4 == 3 else 0, **values}
        domain = problem.narrowed(chosen, "copy")
        config = domain.config(domain.draw(rng, 1)[0])
        plan = problem.plan(config)
        if not is_real:
            plan = replace(plan, source=with_the_stand_in(plan.source, dtype))
        program, inputs = Program(queue, plan), random_inputs(plan.buffers, rng)
        program.check(plan)
        out = np.full(problem.buffers[-1].shape, np.nan, dtype)
        Runner(queue, 1).call(program, plan, {**inputs, "out": out}, keep=False)
        right = is_right("gemm", out, *inputs.values(), **problem.size.optional)
        assert right, (size, dtype, config)


if __name__ == "__main__":
    simulator = list_devices()[0]
    seed, count = map(int, sys.argv[1:])
    small = {"tile_m": 1, "tile_n": [1, 2], "group_x": [32, 64], "group_y": [1, 2, 4]}
    check_random_products(simulator, open_queue(simulator), seed, count, 40, **small)
    print(f"checked on {simulator.name}")
