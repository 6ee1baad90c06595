<%namespace name="cl" file="shared.mako"/>\
<%
    from math import gcd

    real = cl.scalar(dtype)
    staged = local_tiles != "none"
    # Elements in a load of 16 bytes.
    wide = 16 // dtype.itemsize
    threads = group_x * group_y
    # A panel is what one group works on if there are local tiles, and else one work-item.
    panel_m = tile_m * (group_y if staged else 1)
    panel_n = tile_n * vec * (group_x if staged else 1)
    # With local tiles a work-item's rows come in runs, a group apart.
    run = gcd(tile_m, wide) if staged else tile_m
    sums = [(i, j) for i in range(tile_m) for j in range(tile_n)]
%>\
// Multiplies a (m x k) by b (k x n).
//   vec = ${vec}: elements in a vector
//   tile = ${tile_m} x ${tile_n}: rows and vectors that a work-item keeps in registers
//   group = ${group_x} x ${group_y}: work-items in a group
//   depth = ${depth}: steps along k that are written out, and that a local tile holds
//   local_tiles = ${local_tiles}: with two, one is filled while the other is used
//   padded = ${padded}: a's local tile has a longer pitch, against bank conflicts
//   zigzag = ${zigzag}: 32 consecutive work-items cover 8 x 4 places, so they share local loads
//   pack_a = ${pack_a}, pack_b = ${pack_b}: a first pass copies the matrix into contiguous panels
${cl.types(dtype, vec)}

#define PANEL_M ${panel_m}
#define PANEL_N ${panel_n}
#define DEPTH ${depth}
% if staged:
#define PITCH_A (PANEL_M + ${wide if padded else 0})
// Zeros in front fill k up to whole tiles, so that only the first tile needs checks.
#define LEAD(k) (-(k) & (DEPTH - 1))

typedef ${cl.vector(real, wide)} wide_t;
typedef ${cl.vector(real, run)} run_t;
% else:
#define LEAD(k) 0
% endif
% if pack_a:

// Panel by panel, and within one column by column. Rows past the end repeat the last.
__kernel void pack_a(__global const real *restrict a, __global real *restrict packed, int m, int k)
{
    const int row = get_global_id(0) * ${run}, panel = row / PANEL_M, length = k + LEAD(k);
    if (panel * PANEL_M >= m)
        return;
    const int start = get_global_id(1) * 16, end = min(start + 16, length);
    for (int step = start; step < end; step++) {
        const int column = step - LEAD(k);
        __global real *to = packed + ((size_t)panel * length + step) * PANEL_M + row % PANEL_M;
  % for i in range(run):
        to[${i}] = column < 0 ? 0 : a[(size_t)min(${cl.plus("row", i)}, m - 1) * k + column];
  % endfor
    }
}
% endif
% if pack_b:
<% strip = vec if staged else panel_n %>\

// Panel by panel, and within one row by row. Columns past the end are zero.
__kernel void pack_b(__global const real *restrict b, __global real *restrict packed, int n, int k)
{
    const int column = get_global_id(0) * ${strip}, panel = column / PANEL_N, length = k + LEAD(k);
    const int step = get_global_id(1), row = step - LEAD(k);
    if (panel * PANEL_N >= n || step >= length)
        return;
    __global real *to = packed + ((size_t)panel * length + step) * PANEL_N + column % PANEL_N;
    if (row >= 0 && column + ${strip} <= n) {
  % for j in range(strip // vec):
        ((__global vec_t *)to)[${j}] = ${cl.load(vec, cl.plus("b + (size_t)row * n + column", j * vec))};
  % endfor
    } else {
        #pragma unroll 1
        for (int j = 0; j < ${strip}; j++)
            to[j] = row >= 0 && column + j < n ? b[(size_t)row * n + column + j] : 0;
    }
}
% endif

${cl.writer("write_vector", dtype, vec, staged and n % vec == 0)}

void put(vec_t sum, __global real *out, int row, int column, int m, int n)
{
    if (row >= m || column >= n)
        return;
    __global real *to = out + (size_t)row * n + column;
% if vec == 1 or (staged and n % vec == 0):
    write_vector(sum, to);
% else:
    if (column + ${vec} <= n) {
        write_vector(sum, to);
    } else {
        real lanes[${vec}];
        ${cl.store(vec, "sum", "lanes")};
        #pragma unroll 1
        for (int j = 0; j < n - column; j++)
            to[j] = lanes[j];
    }
% endif
}
##
## Without local tiles: a work-item walks along k by itself.
<%def name="direct()">\
    const int row = get_global_id(1) * PANEL_M, column = get_global_id(0) * PANEL_N;
    if (row >= m || column >= n)
        return;
  % if not pack_b and panel_n > 1:
    if (column + PANEL_N > n) {
        // The last, narrow panel.
        for (int i = row; i < min(row + PANEL_M, m); i++)
            for (int j = column; j < n; j++) {
                real sum = 0;
                for (int step = 0; step < k; step++)
                    sum += a[${"(size_t)row * k + (size_t)step * PANEL_M + i - row" if pack_a else "(size_t)i * k + step"}] * b[(size_t)step * n + j];
                out[(size_t)i * n + j] = sum;
            }
        return;
    }
  % endif
  % if pack_a:
    a += (size_t)row * k;
  % else:
    % for i in range(tile_m):
    __global const real *a${i} = a + (size_t)min(${cl.plus("row", i)}, m - 1) * k;
    % endfor
  % endif
    b += ${"(size_t)column * k" if pack_b else "column"};

    #pragma unroll ${depth}
    for (long step = 0; step < k; step++) {
  % for j in range(tile_n):
        const vec_t b${j} = ${f"((__global const vec_t *)b)[{j}]" if pack_b else cl.load(vec, cl.plus("b", j * vec))};
  % endfor
  % for i, j in sums:
        sum${i}_${j} += ${f"a[{i}]" if pack_a else f"a{i}[step]"} * b${j};
  % endfor
  % if pack_a:
        a += PANEL_M;
  % endif
        b += ${"PANEL_N" if pack_b else "n"};
    }

  % for i, j in sums:
    put(sum${i}_${j}, out, ${cl.plus("row", i)}, ${cl.plus("column", j * vec)}, m, n);
  % endfor
</%def>\
##
## With local tiles. A tile is moved in pieces of `wide_t`, first to registers and then to local memory.
<%
    pieces = {"a": panel_m * depth // wide, "b": panel_n * depth // wide}
    moves = [(side, i) for side in "ab" for i in range(max(1, pieces[side] // threads))]
    packed = {"a": pack_a, "b": pack_b}
    # Pieces in a line of the tile as global memory holds it.
    line = {"a": (panel_m if pack_a else depth) // wide, "b": panel_n // wide}
%>\
<%def name="fetch(first)" buffered="True">\
  % for side, i in moves:
<%
    name = f"{side}{i}"
    aligned = packed[side] or (k if side == "a" else n) % wide == 0
    step = f"{name}_{'place' if side == 'a' else 'line'}"
    if aligned:
        value = f"*(__global const wide_t *){name}"
        if first and not packed[side]:
            value = f"{step} < lead ? (wide_t)0 : {value}"
    else:
        lanes = [f"{name}[{e if side == 'a' else f'min({e}, {name}_last)'}]" for e in range(wide)]
        if first:
            lanes = [f"{cl.plus(step, e * (side == 'a'))} < lead ? 0 : {x}" for e, x in enumerate(lanes)]
        value = f"(wide_t)({', '.join(lanes)})"
    stride = {"a": "DEPTH * PANEL_M" if pack_a else "DEPTH", "b": "DEPTH * PANEL_N" if pack_b else "(size_t)DEPTH * n"}
%>\
next_${name} = ${value};
${name} += ${stride[side]};
  % endfor
</%def>\
##
<%def name="stage()" buffered="True">\
  % for side, i in moves:
<%
    name = f"{side}{i}"
    guard = f"if (id < {pieces[side]}) " if pieces[side] < threads else ""
%>\
    % if side == "a" and not pack_a:
      % for e in range(wide):
${guard}tile_a[turn][${cl.plus(f"{name}_place", e)}][${name}_line] = next_${name}.s${e};
      % endfor
    % else:
${guard}*(__local wide_t *)&tile_${side}[turn][${name}_line][${name}_place] = next_${name};
    % endif
  % endfor
barrier(CLK_LOCAL_MEM_FENCE);
</%def>\
##
## Two sets of operands take turns, so that one is loaded while the other is multiplied.
<%def name="operands(step)" buffered="True">\
  % for i in range(tile_m // run):
u${step % 2}_${i} = *(__local const run_t *)&tile_a[turn][${step}][${cl.plus("y", i * run * group_y)}];
  % endfor
  % for j in range(tile_n):
v${step % 2}_${j} = *(__local const vec_t *)&tile_b[turn][${step}][${cl.plus("x", j * vec * group_x)}];
  % endfor
</%def>\
##
<%def name="multiply(step)" buffered="True">\
  % for i in range(tile_m):
${" ".join(f"sum{i}_{j} += {cl.lane(f'u{step % 2}_{i // run}', i % run, run)} * v{step % 2}_{j};" for j in range(tile_n))}
  % endfor
</%def>\
##
<%def name="tiled()">\
<% double = local_tiles == "double" %>\
    __local real tile_a[${1 + double}][DEPTH][PITCH_A] __attribute__((aligned(16)));
    __local real tile_b[${1 + double}][DEPTH][PANEL_N] __attribute__((aligned(16)));
    const uint id = get_local_id(1) * ${group_x} + get_local_id(0);
    const int top = get_group_id(1) * PANEL_M, left = get_group_id(0) * PANEL_N, lead = LEAD(k);
  % if zigzag:
    const int x = (id / 32 % ${group_x // 8} * 8 + id / 2 % 8) * ${vec};
    const int y = (id / 32 / ${group_x // 8} * 4 + id / 16 % 2 * 2 + id % 2) * ${run};
  % else:
    const int x = get_local_id(0) * ${vec}, y = get_local_id(1) * ${run};
  % endif

    // Rows and columns past the edges repeat the last ones. Their sums are never stored.
  % for side, i in moves:
<%
    name = f"{side}{i}"
    index = f"id % {pieces[side]}" if pieces[side] < threads else "id"
%>\
    const int ${name}_line = ${cl.plus(f"{index} / {line[side]}", i * threads // line[side])}, ${name}_place = id % ${line[side]} * ${wide};
    % if packed[side]:
    __global const real *${name} = ${side} + (size_t)${"top" if side == "a" else "left"} * (k + lead) + (${cl.plus(index, i * threads)}) * ${wide};
    % elif side == "a":
    __global const real *${name} = a + (long)min(top + ${name}_line, m - 1) * k + ${name}_place - lead;
    % else:
    const int ${name}_column = min(left + ${name}_place, n - ${1 if n % wide else wide})${f", {name}_last = n - 1 - {name}_column" if n % wide else ""};
    __global const real *${name} = b + (long)(${name}_line - lead) * n + ${name}_column;
    % endif
  % endfor
    wide_t ${", ".join(f"next_{side}{i}" for side, i in moves)};
    run_t ${", ".join(f"u{s}_{i}" for s in range(2) for i in range(tile_m // run))};
    vec_t ${", ".join(f"v{s}_{j}" for s in range(2) for j in range(tile_n))};
    int turn = 0;

${cl.indent(fetch(True))}\
  % if double:
${cl.indent(stage() + operands(0))}\
  % endif
    for (int rest = k + lead - DEPTH; rest >= 0; rest -= DEPTH) {
  % if not double:
${cl.indent(stage() + operands(0), 2)}\
  % endif
        if (rest > 0) {
${cl.indent(fetch(False), 3)}\
        }
  % for step in range(depth):
    % if step + 1 < depth:
${cl.indent(operands(step + 1), 2)}\
    % elif double:
        turn ^= 1;
${cl.indent(stage() + operands(0), 2)}\
    % else:
        barrier(CLK_LOCAL_MEM_FENCE);
    % endif
${cl.indent(multiply(step), 2)}\
  % endfor
    }

  % for i, j in sums:
    put(sum${i}_${j}, out, ${cl.plus("top + y", i // run * run * group_y + i % run)}, ${cl.plus("left + x", j * vec * group_x)}, m, n);
  % endfor
</%def>\

__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void gemm(__global const real *restrict a, __global const real *restrict b,
          __global real *restrict out, int m, int n, int k)
{
% for i in range(tile_m):
    vec_t ${", ".join(f"sum{i}_{j} = 0" for j in range(tile_n))};
% endfor
${tiled() if staged else direct()}\
}
