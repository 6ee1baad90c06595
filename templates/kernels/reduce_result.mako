## Follows the kernels of a reduction whose result has another type than it is computed in.

__kernel void convert_result(__global const real *totals, __global ${result_type} *out, long count)
{
    const long i = get_global_id(0);
    if (i < count) {
        const real total = totals[i];
        out[i] = ${conversion};
    }
}
