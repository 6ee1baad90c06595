<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
<%
    from math import gcd

    real = "double" if dtype.itemsize == 8 else "float"
    # Elements in 16 bytes of local memory.
    wide = 2 if dtype.itemsize == 8 else 4
    threads, double = group_x * group_y, local_tiles == "double"
    # A work-item's rows come in runs, a group apart.
    run = gcd(tile_m, wide)
    panel = {"a": tile_m * group_y, "b": tile_n * vec * group_x}
    edge, origin = {"a": "m", "b": "n"}, {"a": "top", "b": "left"}
    packed = {"a": pack_a, "b": pack_b}
    # Local tiles hold a line for each step. A matrix whose lines run along k is turned on its way.
    turned = {"a": not (pack_a or a_transposed), "b": b_transposed and not pack_b}
    aligned = {s: packed[s] or (k if turned[s] else m if s == "a" else n) % wide == 0 for s in "ab"}
    # A tile moves in pieces of `width` values, first to registers and then to local memory. Without
    # alignment, each value is a load of its own, and adjacent work-items should load adjacent values:
    # - Across k, the values of a piece are then strided.
    # - Along k, a piece is one value. Each needs a pointer, so over 32 sums leave too few registers.
    strided = {s: not (aligned[s] or turned[s]) for s in "ab"}
    width = {s: 1 if turned[s] and not aligned[s] and vec * tile_m * tile_n <= 32 else wide for s in "ab"}
    # The pieces in a tile, and in one line of its matrix.
    pieces = {s: panel[s] * depth // width[s] for s in "ab"}
    line = {s: (depth if turned[s] else panel[s]) // width[s] for s in "ab"}
    # Where each value of a piece is, from the first.
    offsets = {s: [e * (line[s] if strided[s] else 1) for e in range(width[s])] for s in "ab"}
    advance = {s: f"DEPTH * {panel[s]}" if packed[s] else "DEPTH" if turned[s] else f"(size_t)DEPTH * {edge[s]}" for s in "ab"}
    moves = [(s, f"{s}{i}", i) for s in "ab" for i in range(max(1, pieces[s] // threads))]
%>\
// Blocked in local memory: a group multiplies tiles of a and b.
//   vec = ${vec}: elements in a vector
//   tile = ${tile_m} x ${tile_n}: rows and vectors that a work-item keeps in registers
//   group = ${group_x} x ${group_y}: work-items in a group
//   depth = ${depth}: steps along k that a local tile holds
//   local_tiles = ${local_tiles}: with two, one is filled while the other is used
//   padded = ${padded}: a tile that is turned on its way has a longer pitch, against bank conflicts
//   zigzag = ${zigzag}: 32 consecutive work-items cover 8 x 4 places, so they share local loads
//   serpentine = ${serpentine}: every other row is multiplied backwards, so an operand is always reused
//   eager_fetch = ${eager_fetch}: the next tile is fetched without a branch
//   scalar_stores = ${scalar_stores}: sums go singly through local memory, so the compiler may put them in any registers, and their stores coalesce
//   pack_a = ${pack_a}, pack_b = ${pack_b}: a first pass copies the matrix into contiguous panels
#define PANEL_M ${panel["a"]}
#define PANEL_N ${panel["b"]}
#define DEPTH ${depth}
// Zeros in front fill k up to whole tiles, so that only the first tile needs checks.
#define LEAD(k) (-(k) & (DEPTH - 1))
#define WHOLE(edge, panel) ((size_t)(edge + panel - 1) / panel * panel)

typedef ${cl.vector(real, wide)} wide_t;
typedef ${cl.vector(real, run)} run_t;
${gemm.packing(run, vec)}
% if not scalar_stores:
${gemm.column_writer()}
% endif
##
<%def name="fetch(first)" buffered="True">\
  % for side, name, _ in moves:
<%
    step = f"{name}_{'place' if turned[side] else 'line'}"
    if aligned[side]:
        value = f"*(__global const wide_t *){name}"
        if dtype.itemsize == 2 and not packed[side]:
            value = sums.load(dtype, wide, name, True)
        if first and not packed[side]:
            value = f"{step} < lead ? (wide_t)0 : {value}"
    else:
        lanes = []
        for offset in offsets[side]:
            outside = [f"{offset} > {name}_last"] if strided[side] and offset else []
            if first:
                outside.append(f"{cl.plus(step, offset if turned[side] else 0)} < lead")
            lane = sums.load(dtype, 1, cl.plus(name, offset))
            lanes.append(f"{' || '.join(outside)} ? 0 : {lane}" if outside else lane)
        value = f"({cl.vector(real, width[side])})({', '.join(lanes)})"
%>\
next_${name} = ${value};
${name} += ${advance[side]};
  % endfor
</%def>\
##
<%def name="stage()" buffered="True">\
  % for side, name, _ in moves:
<% guard = f"if (id < {pieces[side]}) " if pieces[side] < threads else "" %>\
    % if turned[side] or strided[side]:
      % for e, offset in enumerate(offsets[side]):
<% place = cl.plus(f"{name}_place", offset) %>\
        % if turned[side]:
${guard}tile_${side}[turn][${place}][${name}_line] = ${cl.lane(f"next_{name}", e, width[side])};
        % else:
${guard}tile_${side}[turn][${name}_line][${place}] = ${cl.lane(f"next_{name}", e, width[side])};
        % endif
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
<% u = cl.lane(f"u{step % 2}_{i // run}", i % run, run) %>\
    % if serpentine:
<% lanes = [(j, e) for j in range(tile_n) for e in range(vec)][:: (-1) ** i] %>\
${" ".join(f"{cl.lane(f'sum{i}_{j}', e, vec)} += {u} * {cl.lane(f'v{step % 2}_{j}', e, vec)};" for j, e in lanes)}
    % else:
${" ".join(f"sum{i}_{j} += {u} * v{step % 2}_{j};" for j in range(tile_n))}
    % endif
  % endfor
</%def>\

${gemm.signature()}
{
% for side in "ab":
    __local real tile_${side}[${1 + double}][DEPTH][${cl.plus(f"PANEL_{edge[side].upper()}", wide * padded * turned[side])}] __attribute__((aligned(16)));
% endfor
% if scalar_stores:
    // The odd pitch is against bank conflicts.
    __local real gathered[${group_y}][PANEL_N + 1];
% endif
${gemm.place(*panel.values(), *(f"WHOLE({edge[s]}, {panel[s]}) * (k + LEAD(k))" if packed[s] else f"(size_t){edge[s]} * k" for s in "ab"))}\
    const uint id = get_local_id(1) * ${group_x} + get_local_id(0);
    const int lead = LEAD(length);
% if zigzag:
    const int x = (id / 32 % ${group_x // 8} * 8 + id / 2 % 8) * ${vec};
    const int y = (id / 32 / ${group_x // 8} * 4 + id / 16 % 2 * 2 + id % 2) * ${run};
% else:
    const int x = get_local_id(0) * ${vec}, y = get_local_id(1) * ${run};
% endif

    // Rows and columns past the edges repeat the last ones, or are zeros. Their sums are never stored.
% for side, name, i in moves:
<% index = f"id % {pieces[side]}" if pieces[side] < threads else "id" %>\
    const int ${name}_line = ${cl.plus(f"{index} / {line[side]}", i * threads // line[side])}, ${name}_place = id % ${line[side]} * ${1 if strided[side] else width[side]};
  % if packed[side]:
    __global const real *${name} = ${side} + (size_t)${origin[side]} * (k + lead) + (${cl.plus(index, i * threads)}) * ${wide};
  % elif turned[side]:
    __global const stored *${name} = ${side} + (long)min(${origin[side]} + ${name}_line, ${edge[side]} - 1) * k + first + ${name}_place - lead;
  % else:
    const int ${name}_start = min(${origin[side]} + ${name}_place, ${edge[side]} - ${wide if aligned[side] else 1})${"" if aligned[side] else f", {name}_last = {edge[side]} - 1 - {name}_start"};
    __global const stored *${name} = ${side} + (long)(first + ${name}_line - lead) * ${edge[side]} + ${name}_start;
  % endif
% endfor
% for side in "ab":
    ${cl.vector(real, width[side])} ${", ".join(f"next_{name}" for own, name, _ in moves if own == side)};
% endfor
    run_t ${", ".join(f"u{s}_{i}" for s in range(2) for i in range(tile_m // run))};
    vec_t ${", ".join(f"v{s}_{j}" for s in range(2) for j in range(tile_n))};
${gemm.zeroed_sums()}\
    int turn = 0;

${cl.indent(fetch(True))}\
% if double:
${cl.indent(stage() + operands(0))}\
% endif
    for (int rest = length + lead - DEPTH; rest >= 0; rest -= DEPTH) {
% if not double:
${cl.indent(stage() + operands(0), 2)}\
% endif
## That repeated fetch has no checks, so the last tile must not start before the matrix does.
## A later part of a split never does, because a part's `span` is at least `depth`.
% if eager_fetch and k >= depth:
        // After the last tile, that tile is fetched again.
  % for side, name, _ in moves:
        ${name} -= rest > 0 ? 0 : ${advance[side]};
  % endfor
${cl.indent(fetch(False), 2)}\
% else:
        if (rest > 0) {
${cl.indent(fetch(False), 3)}\
        }
% endif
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

% if scalar_stores:
  % for i in range(tile_m):
    % for j in range(tile_n):
    ${" ".join(f"gathered[y / {run}][{cl.plus('x', j * vec * group_x + e)}] = {cl.lane(f'sum{i}_{j}', e, vec)};" for e in range(vec))}
    % endfor
${cl.indent(gemm.put_gathered(group_y, panel["b"], cl.plus(f"top + line * {run}", i // run * run * group_y + i % run)))}\
  % endfor
% else:
<% column = lambda j: cl.plus("left + x", j * vec * group_x) %>\
${gemm.put_tile(lambda i: cl.plus("top + y", i // run * run * group_y + i % run), column, column)}\
% endif
}
