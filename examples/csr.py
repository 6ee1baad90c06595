"""A sparse matrix times a vector: tuned once on generated matrices, and then called with any."""

import numpy as np
import scipy.sparse

import tuner

SOURCE = """
__kernel void csr(__global const int *starts, __global const int *columns,
                  __global const float *values, __global const float *x, __global float *y,
                  int rows)
{
    // LANES work-items share a row.
    __local float sums[WG];
    const int row = get_global_id(0) / LANES, item = get_local_id(0), lane = item % LANES;
    float sum = 0;
    if (row < rows)
        for (int i = starts[row] + lane; i < starts[row + 1]; i += LANES)
            sum += values[i] * x[columns[i]];
    for (int step = LANES / 2; step > 0; step /= 2) {
        sums[item] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (lane < step)
            sum += sums[item + step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (row < rows && lane == 0)
        y[row] = sum;
}
"""


def random_structure(rng: np.random.Generator, rows: int, cols: int, nonzeros: int) -> dict:
    """Two inputs that must agree. The values and the vector get cltune's own random data."""
    cuts = np.sort(rng.integers(nonzeros + 1, size=rows - 1))
    return {"starts": np.r_[0, cuts, nonzeros], "columns": rng.integers(cols, size=nonzeros)}


def multiply(
    starts: np.ndarray, columns: np.ndarray, values: np.ndarray, x: np.ndarray, rows: int, cols: int
) -> np.ndarray:
    return scipy.sparse.csr_array((values, columns, starts), (rows, cols)) @ x


space = tuner.Space(
    "csr",
    source=SOURCE,
    dims={"rows": 20_000, "cols": 20_000, "nonzeros": 400_000},
    params={"WG": [64, 256], "LANES": [1, 4, 16]},
    buffers=[
        tuner.Buffer("starts", "in", ["rows + 1"], dtype=np.int32),
        tuner.Buffer("columns", "in", ["nonzeros"], dtype=np.int32),
        tuner.Buffer("values", "in", ["nonzeros"]),
        tuner.Buffer("x", "in", ["cols"]),
        tuner.Buffer("y", "out", ["rows"]),
    ],
    launches=[
        tuner.Launch(
            "csr",
            args=["starts", "columns", "values", "x", "y", "rows"],
            global_size="rows * LANES",
            local_size="WG",
        )
    ],
    fill=random_structure,
    reference=multiply,
    flops="2 * nonzeros",
    any_size=True,
)

if __name__ == "__main__":
    print(tuner.search(space, trials=8))
    product = tuner.load(space)
    rng = np.random.default_rng(0)
    for shape, density in [((3001, 777), 0.02), ((5, 90_000), 0.3), ((40_000, 9), 0.01)]:
        dense = rng.random(shape, np.float32)
        a = scipy.sparse.csr_array(np.where(dense < density, dense, 0))
        x = rng.random(shape[1], np.float32)
        np.testing.assert_allclose(product(a.indptr, a.indices, a.data, x), a @ x, rtol=1e-4)
        print(f"{shape} with {a.nnz:,} values: {product.timing.time_ms:.2f} ms")
