## Follows the kernels of a reduction whose result has another type than it is computed in.

% if is_a_position:
// Each result has `length` terms, which lie `stride` apart.
% endif
__kernel void convert_result(__global const real *totals, __global ${result_type} *out, long count${", long stride, long length" if is_a_position else ""})
{
    const long i = get_global_id(0);
    if (i < count) {
        const real total = totals[i];
% if is_a_position:
        const long position = ~(uint)${"total.y" if has_pairs else "total"} / (uint)stride % (uint)length;
% endif
        out[i] = ${conversion};
    }
}
