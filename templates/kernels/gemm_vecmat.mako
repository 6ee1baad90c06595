<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
<%
    column = lambda j: cl.plus("column", j * vec * group_x)
    # A GPU hides the latency of memory only if all loads are issued before the first is used.
    ahead = 1 if device.kind == "cpu" else depth
%>\
// A vector, or a few rows, times a matrix. A group's x runs along b's rows, and its y shares k.
//   vec = ${vec}: elements in a vector, along n
//   tile = ${tile_m} x ${tile_n}: rows and vectors that a work-item keeps in registers
//   group = ${group_x} x ${group_y}: work-items in a group
//   depth = ${depth}: steps along k that are written out
${sums.column_reader(dtype, vec, n, b_transposed)}

${gemm.column_writer()}

${gemm.signature()}
{
% if group_y > 1:
    __local vec_t shared[${tile_m * tile_n}][${group_x * group_y}];
% endif
${gemm.place(tile_m, tile_n * vec * group_x)}\
    const int rank = get_local_id(1), id = rank * ${group_x} + get_local_id(0);
    const int row = top, column = left + get_local_id(0) * ${vec};
${gemm.rows_of_a()}\
    const int ${", ".join(f"start{j} = START({column(j)}, n)" for j in range(tile_n))};
${gemm.zeroed_sums()}\

    #pragma unroll ${depth // ahead}
    for (long base = first + rank; base < first + length; base += ${ahead * group_y}) {
% for d in range(ahead):
<% step, inside = f"({cl.plus('base', d * group_y)})" if d else "base", f"{cl.plus('base', d * group_y)} < first + length ? " * (d > 0) %>\
  % for j in range(tile_n):
        const vec_t b${d}_${j} = ${inside}${gemm.of_b(f"start{j}", step)}${" : 0" * (d > 0)};
  % endfor
  % for i in range(tile_m):
        const real u${d}_${i} = ${inside}${gemm.of_a(i, step)}${" : 0" * (d > 0)};
  % endfor
% endfor
% for d in range(ahead):
  % for i in range(tile_m):
        ${" ".join(f"sum{i}_{j} += u{d}_{i} * b{d}_{j};" for j in range(tile_n))}
  % endfor
% endfor
    }

${sums.group_sums([f"sum{i}_{j}" for i in range(tile_m) for j in range(tile_n)], group_y, group_x)}\
    if (rank > 0)
        return;
${gemm.put_tile(lambda i: cl.plus("row", i), column, "start{}".format)}\
}
