<%namespace name="sums" file="sums.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
<%
    most = 128 * tile_n
    step = lambda d: f"(step + {d})" if d else "step"
%>\
// A vector, or a few rows, times a matrix, on a CPU. Multiples of b's rows are added to sums that
// stay in the cache. So b is read in long runs, which the prefetcher can follow.
//   vec = ${vec}: elements in a vector, along n
//   tile = ${tile_m} x ${tile_n}: rows, and runs of 128 vectors, that a work-item sums
//   depth = ${depth}: rows of b that are added in one pass over the sums
${sums.column_reader(dtype, vec, n)}

${gemm.column_writer()}

${gemm.signature()}
{
${gemm.place(tile_m, most * vec)}\
    const int row = top, vectors = min((n - left + ${vec - 1}) / ${vec}, ${most});
${gemm.rows_of_a()}\
    vec_t sum[${most}][${tile_m}];
    for (int j = 0; j < vectors; j++)
        ${" = ".join(f"sum[j][{i}]" for i in range(tile_m))} = 0;

    long step = first;
% for rows in dict.fromkeys((depth, 1)):
    for (; step + ${rows} <= first + length; step += ${rows}) {
  % for d in range(rows):
        const real ${", ".join(f"u{d}_{i} = {gemm.of_a(i, step(d))}" for i in range(tile_m))};
  % endfor
        for (int j = 0; j < vectors; j++) {
            const int start = START(left + j * ${vec}, n);
  % for d in range(rows):
            const vec_t b${d} = ${gemm.of_b("start", step(d))};
  % endfor
  % for i in range(tile_m):
            sum[j][${i}] = sum[j][${i}] + ${" + ".join(f"u{d}_{i} * b{d}" for d in range(rows))};
  % endfor
        }
    }
% endfor

    for (int i = 0; i < min(${tile_m}, m - row); i++) {
        for (int j = 0; j < vectors; j++) {
            const int column = left + j * ${vec};
            put_columns(sum[j][i], out + (size_t)(row + i) * n, column, START(column, n), n);
        }
    }
}
