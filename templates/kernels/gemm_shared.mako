## What the families of `gemm` share. Each def returns its text.
<%namespace name="cl" file="shared.mako"/>
<%namespace name="sums" file="sums.mako"/>
<%! import numpy as np %>

<%def name="signature()" buffered="True">\
__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void gemm(__global const ${"real" if pack_a else "stored"} *restrict a, __global const ${"real" if pack_b else "stored"} *restrict b,
          __global stored *${"whole" if split_k else "restrict out"}, __global ${"real *parts" if split_k else "stored *unused"},
          int m, int n, int k, int span, int batch, int a_count, int b_count)\
</%def>

<%def name="column_writer()" buffered="True">\
${sums.column_writer(np.result_type(dtype, "f4") if split_k else dtype, "result", vec, n)}\
</%def>

## Finds the group's block of the output, at `top` and `left`, and its `length` steps along k from
## `first` on. Moves the pointers to its matrices, whose sizes are `a_size` and `b_size`. A band is
## `band` rows of blocks. Groups go down a band and then across, so those that run together share tiles.
<%def name="place(rows, columns, a_size='(size_t)m * k', b_size='(size_t)n * k', band=1)" buffered="True">\
    const uint across = (n + ${columns - 1}) / ${columns}, down = (m + ${rows - 1}) / ${rows};
    const uint block = get_group_id(0), layer = block / across / down;
% if band > 1:
    const uint in_matrix = block - layer * down * across, band_top = in_matrix / across / ${band} * ${band};
    const uint in_band = in_matrix - band_top * across, band_height = min(down - band_top, ${band}u);
    const int left = in_band / band_height * ${columns}, top = (band_top + in_band % band_height) * ${rows};
% else:
    const int left = block % across * ${columns}, top = (block / across - layer * down) * ${rows};
% endif
% if split_k:
    __global real *restrict out = ${"parts" if dtype.itemsize == 2 else "span < k ? parts : whole"};
    const int first = ${"layer / batch" if batch > 1 else "layer"} * span, length = min(span, k - first);
% else:
    const int first = 0, length = k;
% endif
% if batch > 1:
    a += layer % batch % a_count * (${a_size});
    b += layer % batch % b_count * (${b_size});
% endif
% if batch > 1 or split_k:
    out += layer * ((size_t)m * n);
% endif
</%def>

## Declares `a0`, `a1`, ...: the rows of a from `row` on. Rows past the end repeat the last.
<%def name="rows_of_a()" buffered="True">\
% for i in range(tile_m):
    __global const stored *a${i} = a + (size_t)min(${cl.plus("row", i)}, m - 1)${" * k" * (not a_transposed)};
% endfor
</%def>

<%def name="of_a(i, step='step')" buffered="True">${sums.load(dtype, 1, f"a{i} + {step}" + " * m" * a_transposed)}</%def>

## The vector of b in the row `step`, from the column `start` on.
<%def name="of_b(start, step='step')" buffered="True">\
get_columns(${f"b + (long){start} * k + {step}, n, k" if b_transposed else f"b + {step} * n + {start}, n"})\
</%def>

## Stores `sum{i}_{j}`. `column(j)` and `start(j)` are as `put_columns` takes them.
<%def name="put_tile(row, column, start)" buffered="True">\
% for i in range(tile_m):
    if (${row(i)} < m) {
  % for j in range(tile_n):
        put_columns(sum${i}_${j}, out + (size_t)(${row(i)}) * n, ${column(j)}, ${start(j)}, n);
  % endfor
    }
% endfor
</%def>

## Stores `lines` rows of sums from the local array `gathered`, so that adjacent work-items write
## adjacent memory. Each takes `lanes` sums at once, and all must get the same number of turns.
## `row` is a C expression in `line`, for that line's row of the output. It uses `id` and `left`.
<%def name="put_gathered(lines, columns, row, lanes=1)" buffered="True">\
<%
    threads, pieces = group_x * group_y, columns // lanes
    result = np.result_type(dtype, "f4") if split_k else dtype
    sum_type = cl.vector(cl.scalar(np.result_type(dtype, "f4")), lanes)
%>\
barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
for (uint done = 0; done < ${lines * pieces}; done += ${threads}) {
    const uint line = (done + id) / ${pieces}, offset = (done + id) % ${pieces} * ${lanes};
    if (${row} < m && left + offset < n) {
        const ${sum_type} sum = *(__local const ${sum_type} *)&gathered[line][offset];
        __global result *to = out + (size_t)(${row}) * n + left + offset;
% if result.itemsize == 2 and lanes > 1:
        // NVIDIA's vstore_half writes the values one by one.
        ushort${lanes} bits;
        vstore_half${lanes}(sum, 0, (half *)&bits);
        *(__global ${cl.vector("uint", lanes // 2)} *)to = as_${cl.vector("uint", lanes // 2)}(bits);
% else:
        ${sums.store(result, lanes, "sum", "to", True)};
% endif
    }
}
barrier(CLK_LOCAL_MEM_FENCE);
</%def>

<%def name="zeroed_sums()" buffered="True">\
% for i in range(tile_m):
    vec_t ${", ".join(f"sum{i}_{j} = 0" for j in range(tile_n))};
% endfor
</%def>

## The first passes. A work-item copies `run` rows of a, or `strip` columns of b.
<%def name="packing(run, strip)" buffered="True">\
% if pack_a:

// Panel by panel, and within one column by column. Rows past the end repeat the last.
__kernel void pack_a(__global const stored *restrict a, __global real *restrict packed, int m, int k)
{
    const int row = get_global_id(0) * ${run}, panel = row / PANEL_M, length = k + LEAD(k);
    if (panel * PANEL_M >= m)
        return;
    a += get_global_id(2) * m * k;
    packed += get_global_id(2) * WHOLE(m, PANEL_M) * length;
    const int start = get_global_id(1) * 16, end = min(start + 16, length);
    for (int step = start; step < end; step++) {
        const long column = step - LEAD(k);
        __global real *to = packed + ((size_t)panel * length + step) * PANEL_M + row % PANEL_M;
  % for i in range(run):
<% own = f"min({cl.plus('row', i)}, m - 1)" %>\
        to[${i}] = column < 0 ? 0 : ${sums.load(dtype, 1, f"a + column * m + {own}" if a_transposed else f"a + (long){own} * k + column")};
  % endfor
    }
}
% endif
% if pack_b:
<% at = lambda j: f"b + (long)(column + {j}) * k + row" if b_transposed else f"b + row * n + column + {j}" %>\

// Panel by panel, and within one row by row. Columns past the end are zero.
__kernel void pack_b(__global const stored *restrict b, __global real *restrict packed, int n, int k)
{
    const int column = get_global_id(0) * ${strip}, panel = column / PANEL_N, length = k + LEAD(k);
    if (panel * PANEL_N >= n)
        return;
    b += get_global_id(2) * n * k;
    packed += get_global_id(2) * WHOLE(n, PANEL_N) * length;
    const int start = get_global_id(1) * 4, end = min(start + 4, length);
    for (int step = start; step < end; step++) {
        const long row = step - LEAD(k);
        __global real *to = packed + ((size_t)panel * length + step) * PANEL_N + column % PANEL_N;
        if (row >= 0 && column + ${strip} <= n) {
  % for j in range(0, strip, vec):
    % if b_transposed:
            *(__global vec_t *)(to + ${j}) = (vec_t)(${", ".join(sums.load(dtype, 1, at(j + i)) for i in range(vec))});
    % else:
            *(__global vec_t *)(to + ${j}) = ${sums.load(dtype, vec, at(j))};
    % endif
  % endfor
        } else {
            for (int j = 0; j < ${strip}; j++)
                to[j] = row >= 0 && column + j < n ? ${sums.load(dtype, 1, at("j"))} : 0;
        }
    }
}
% endif
</%def>
