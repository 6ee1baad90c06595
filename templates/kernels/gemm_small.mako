<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
// Small matrices: work-items are numbered through the whole stack, so a group can take several.
//   vec = ${vec}: elements in a vector
//   tile = ${tile_m} x ${tile_n}: rows and vectors that a work-item keeps in registers
//   group = ${group_x}: work-items in a group
//   depth = ${depth}: steps along k that are written out
${sums.column_reader(dtype, vec, n, b_transposed)}

${gemm.column_writer()}

${gemm.signature()}
{
    const uint across = (n + ${tile_n * vec - 1}) / ${tile_n * vec}, down = (m + ${tile_m - 1}) / ${tile_m};
    const uint id = get_global_id(0), matrix = id / across / down;
    if (matrix >= batch)
        return;
    const int column = id % across * ${tile_n * vec}, row = (id / across - matrix * down) * ${tile_m};
    a += (size_t)(matrix${" % a_count" * (a_repeats > 1)}) * m * k;
    b += (size_t)(matrix${" % b_count" * (b_repeats > 1)}) * n * k;
    out += (size_t)matrix * m * n;
${gemm.rows_of_a()}\
    const int ${", ".join(f"start{j} = START({cl.plus('column', j * vec)}, n)" for j in range(tile_n))};
${gemm.zeroed_sums()}\

    #pragma unroll ${depth}
    for (long step = 0; step < k; step++) {
% for j in range(tile_n):
        const vec_t b${j} = ${gemm.of_b(f"start{j}")};
% endfor
% for i in range(tile_m):
        const real u${i} = ${gemm.of_a(i)};
        ${" ".join(f"sum{i}_{j} += u{i} * b{j};" for j in range(tile_n))}
% endfor
    }

${gemm.put_tile(lambda i: cl.plus("row", i), lambda j: cl.plus("column", j * vec), "start{}".format)}\
}
