<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
<% start = (lambda j: cl.plus("column", j * vec)) if pack_b else "start{}".format %>\
// Blocked in registers: a work-item walks along k by itself.
//   vec = ${vec}: elements in a vector
//   tile = ${tile_m} x ${tile_n}: rows and vectors that a work-item keeps in registers
//   group = ${group_x} x ${group_y}: work-items in a group
//   depth = ${depth}: steps along k that are written out
//   pack_a = ${pack_a}, pack_b = ${pack_b}: a first pass copies the matrix into contiguous panels
#define PANEL_M ${tile_m}
#define PANEL_N ${tile_n * vec}
#define LEAD(k) 0
#define WHOLE(edge, panel) ((size_t)(edge + panel - 1) / panel * panel)
${gemm.packing(tile_m, tile_n * vec)}
% if not pack_b:
${sums.column_reader(dtype, vec, n, b_transposed)}

% endif
${gemm.column_writer()}

${gemm.signature()}
{
${gemm.place(tile_m * group_y, tile_n * vec * group_x, "WHOLE(m, PANEL_M) * k" if pack_a else "(size_t)m * k", "WHOLE(n, PANEL_N) * k" if pack_b else "(size_t)n * k")}\
    const int row = top + get_local_id(1) * PANEL_M, column = left + get_local_id(0) * PANEL_N;
    if (row >= m || column >= n)
        return;
% if pack_a:
    a += (size_t)row * k;
% else:
${gemm.rows_of_a()}\
% endif
% if pack_b:
    b += (size_t)column * k;
% else:
    const int ${", ".join(f"start{j} = START({cl.plus('column', j * vec)}, n)" for j in range(tile_n))};
% endif
${gemm.zeroed_sums()}\

    #pragma unroll ${depth}
    for (long step = first; step < first + length; step++) {
% for j in range(tile_n):
        const vec_t b${j} = ${f"((__global const vec_t *)b)[step * {tile_n} + {j}]" if pack_b else gemm.of_b(start(j))};
% endfor
% for i in range(tile_m):
        const real u${i} = ${f"a[step * PANEL_M + {i}]" if pack_a else gemm.of_a(i)};
        ${" ".join(f"sum{i}_{j} += u{i} * b{j};" for j in range(tile_n))}
% endfor
    }

${gemm.put_tile(lambda i: cl.plus("row", i), lambda j: cl.plus("column", j * vec), start)}\
}
