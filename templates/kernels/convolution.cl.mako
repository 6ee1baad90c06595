<%namespace name="cl" file="shared.mako"/>\
<%!
    import textwrap

    def plus(base, offset):
        return f"{base} {'+' if offset > 0 else '-'} {abs(offset)}" if offset else base

    def lane(name, index, lanes):
        return f"{name}.s{index:x}" if lanes > 1 else name

    def lanes_from(first, count):
        return "s" + "".join(f"{first + i:x}" for i in range(count))

    def indent(text):
        return textwrap.indent(text, "    ")
%>\
<%
    real = capture(cl.scalar, dtype)
    index = f"{'int' if real == 'float' else 'long'}{vec}"
    radius = filter // 2
    staged = local_tile != "none"
    # Pixels in one load. A piece of 16 bytes is the widest access that a GPU has.
    piece = min(vec, 16 // dtype.itemsize) if window else vec
    aligned = window and width % piece == 0
    halo = -(-radius // piece) * piece if window else radius
    step_x = vec * group_x if strided else vec
    sums = [(ty, tx) for ty in range(tile_y) for tx in range(tile_x)]
%>\
// Correlates an image with a ${filter} x ${filter} filter. Pixels outside the image are zero.
//   vec = ${vec}: pixels in a vector
//   group = ${group_x} x ${group_y}: work-items in a group
//   tile = ${tile_x} x ${tile_y}: vectors that a work-item keeps in registers
//   strided = ${strided}: a work-item's vectors lie a group apart, so that neighbours coalesce
//   unroll_x = ${unroll_x}, unroll_y = ${unroll_y}: the filter's columns and rows are written out
//   window = ${window}: each pixel of a row is loaded once, and shifted in registers
//   local_tile = ${local_tile}: the group stages its pixels in local memory
//   weights_in = ${weights_in}: the filter's address space
//   interior = ${interior}: work away from the edges skips the edge checks
% if real == "double":
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif

#define FILTER ${filter}
#define RADIUS ${radius}
#define HALO ${halo}  // columns loaded on either side of the outputs
#define BLOCK_W ${group_x * tile_x * vec}
#define BLOCK_H ${group_y * tile_y}
% if staged:
#define PITCH (BLOCK_W + 2 * HALO + ${(piece if window else 1) if local_tile == "padded" else 0})
% endif

typedef ${real} real;
typedef ${cl.vector(real, vec)} vec_t;
% if window:
typedef ${cl.vector(real, piece)} piece_t;
% endif

real pixel(__global const real *image, int y, int x, int height, int width)
{
    return y >= 0 && y < height && x >= 0 && x < width ? image[(size_t)y * width + x] : 0;
}
% if vec > 1 and not staged and (interior or not window):

vec_t pixels(__global const real *image, int y, int x, int height, int width)
{
    if (y < 0 || y >= height)
        return 0;
    const long first = (long)y * width + x;
    if (first >= 0 && first + ${vec} <= (long)height * width) {
        // Lanes past the edge fall in the next or the previous row: safe to load, then masked.
        const ${index} column = x + (${index})(${", ".join(map(str, range(vec)))});
        return (column >= 0) & (column < width) ? ${cl.load(vec, "image + first")} : (vec_t)0;
    }
  % if vec <= 4:
    return (vec_t)(${", ".join(f"pixel(image, y, {plus('x', i)}, height, width)" for i in range(vec))});
  % else:
    real lanes[${vec}];
    #pragma unroll 1
    for (int i = 0; i < ${vec}; i++)
        lanes[i] = pixel(image, y, x + i, height, width);
    return ${cl.load(vec, "lanes")};
  % endif
}
% endif
% if window:

piece_t piece_at(__global const real *image, int y, int x, int height, int width)
{
  % if aligned:
    // The width is a multiple of the piece, so a piece lies wholly inside or wholly outside.
    const bool inside = y >= 0 && y < height && x >= 0 && x < width;
    return inside ? *(__global const piece_t *)(image + (size_t)y * width + x) : (piece_t)0;
  % else:
    return (piece_t)(${", ".join(f"pixel(image, y, {plus('x', i)}, height, width)" for i in range(piece))});
  % endif
}
% endif

void put(vec_t sum, __global real *out, int y, int x, int height, int width)
{
    if (y >= height || x >= width)
        return;
    __global real *target = out + (size_t)y * width + x;
% if vec == 1:
    *target = sum;
% elif aligned:
  % for first in range(0, vec, piece):
    ${f"if (x + {first} < width) " if first else ""}((__global piece_t *)target)[${first // piece}] = sum.${lanes_from(first, piece)};
  % endfor
% else:
    if (x + ${vec} <= width) {
        ${cl.store(vec, "sum", "target")};
    } else {
        real lanes[${vec}];
        ${cl.store(vec, "sum", "lanes")};
        #pragma unroll 1
        for (int i = 0; i < width - x; i++)
            target[i] = lanes[i];
    }
% endif
}
##
## One load, `row` and `column` away from the work-item's first output. Both count from the
## filter's corner. `origin` is "checked", "global" or "local".
<%def name="fetch(origin, row, column, whole_piece=False)">\
<%
    if origin == "checked":
        function = "piece_at" if whole_piece else "pixels" if vec > 1 else "pixel"
        text = f"{function}(image, top + {row}, left + {column}, height, width)"
    else:
        pointer = f"corner + {row} * {'PITCH' if origin == 'local' else 'pitch'} + {column}"
        if whole_piece and (aligned or origin == "local"):
            text = f"*(__{origin} const piece_t *)({pointer})"
        else:
            text = capture(cl.load, piece if whole_piece else vec, pointer)
%>${text}</%def>\
##
## Adds one image row to the sums. `uses` pairs each tile row with the filter row that it needs.
<%def name="add_row(origin, row, uses, columns, shifted)">\
% if shifted:
<%
    skew = halo - radius
    starts = sorted({
        (tx * step_x + skew + offset) // piece * piece
        for tx in range(tile_x) for offset in range(filter + vec - 1)
    })
%>\
  % for start in starts:
const piece_t p${start} = ${fetch(origin, row, f"({start - skew})" if start < skew else start - skew, True)};
  % endfor
% endif
% for dx in columns:
  % for tx in range(tile_x):
    % if shifted:
<% at = [tx * step_x + skew + dx + i for i in range(vec)] %>\
v = (vec_t)(${", ".join(lane(f"p{i // piece * piece}", i % piece, piece) for i in at)});
    % else:
v = ${fetch(origin, row, plus(dx, tx * step_x) if dx == "dx" else dx + tx * step_x)};
    % endif
    % for ty, dy in uses:
sum${ty}_${tx} += weights[${dy} * FILTER + ${dx}] * v;
    % endfor
  % endfor
% endfor
</%def>\
##
## Adds the whole filter. With its rows written out, one load serves every tile row that needs it.
<%def name="add_filter(origin, all_columns, shifted, compact=False)">\
<%
    if unroll_y:
        rows = [
            (r, [(ty, r - ty) for ty in range(tile_y) if 0 <= r - ty < filter])
            for r in range(tile_y + filter - 1)
        ]
    else:
        rows = [(f"(dy + {ty})" if ty else "dy", [(ty, "dy")]) for ty in range(tile_y)]
    columns = range(filter) if all_columns else ["dx"]
    body = ""
    for row, uses in rows:
        text = capture(add_row, origin, row, uses, columns, shifted)
        body += "{\n" + indent(text) + "}\n" if shifted else text
    for name in ["dx"] * (not all_columns) + ["dy"] * (not unroll_y):
        loop_head = f"for (int {name} = 0; {name} < FILTER; {name}++) {{\n"
        body = "#pragma unroll 1\n" * compact + loop_head + indent(body) + "}\n"
%>${body}</%def>\
##
<%def name="stage(checked)">\
<%
    lanes = piece if window else 1
    if checked:
        value = f"{'piece_at' if window else 'pixel'}(image, block_y - RADIUS + r, block_x - HALO + c, height, width)"
    else:
        pointer = "image + (size_t)(block_y - RADIUS + r) * width + block_x - HALO + c"
        value = f"*(__global const piece_t *)({pointer})" if aligned else capture(cl.load, lanes, pointer)
%>\
for (int r = get_local_id(1); r < BLOCK_H + 2 * RADIUS; r += ${group_y})
    for (int c = get_local_id(0) * ${lanes}; c < BLOCK_W + 2 * HALO; c += ${group_x * lanes})
        ${"*(__local piece_t *)(block + r * PITCH + c)" if window else "block[r * PITCH + c]"} = ${value};
</%def>\

__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void convolve(__global const real *restrict image, __${weights_in} ${"const " if weights_in == "global" else ""}real *restrict weights,
              __global real *restrict out, int height, int width)
{
    const int block_x = get_group_id(0) * BLOCK_W, block_y = get_group_id(1) * BLOCK_H;
    const int x = block_x + get_local_id(0) * ${vec if strided else vec * tile_x};
    const int y = block_y + get_local_id(1) * ${tile_y};
    vec_t v;
% for ty in range(tile_y):
    vec_t ${", ".join(f"sum{ty}_{tx} = 0" for tx in range(tile_x))};
% endfor

% if staged:
    __local real block[(BLOCK_H + 2 * RADIUS) * PITCH] __attribute__((aligned(16)));
  % if interior:
    if (block_y >= RADIUS && block_y + BLOCK_H + RADIUS <= height
        && block_x >= HALO && block_x + BLOCK_W + HALO <= width) {
${indent(indent(capture(stage, False)))}\
    } else {
${indent(indent(capture(stage, True)))}\
    }
  % else:
${indent(capture(stage, True))}\
  % endif
    barrier(CLK_LOCAL_MEM_FENCE);

    __local const real *corner = block + (y - block_y) * PITCH + x - block_x + HALO - RADIUS;
${indent(capture(add_filter, "local", unroll_x, window))}\
% else:
    if (y >= height || x >= width)
        return;
    const int top = y - RADIUS, left = x - RADIUS;
  % if interior:
    if (top >= 0 && y + ${tile_y} + RADIUS <= height && x >= HALO && x + ${(tile_x - 1) * step_x + vec} + HALO <= width) {
        const size_t pitch = width;
        __global const real *corner = image + top * pitch + left;
${indent(indent(capture(add_filter, "global", unroll_x, window)))}\
        __global real *target = out + y * pitch + x;
    % for ty, tx in sums:
      % if aligned:
        % for first in range(0, vec, piece):
        *(__global piece_t *)(target + ${ty} * pitch + ${tx * step_x + first}) = sum${ty}_${tx}.${lanes_from(first, piece)};
        % endfor
      % else:
        ${cl.store(vec, f"sum{ty}_{tx}", f"target + {ty} * pitch + {tx * step_x}")};
      % endif
    % endfor
        return;
    }

    // Few work-items come here, so short code matters more than fast code.
${indent(capture(add_filter, "checked", False, False, True))}\
  % else:
${indent(capture(add_filter, "checked", unroll_x, window))}\
  % endif
% endif

% for ty, tx in sums:
    put(sum${ty}_${tx}, out, ${plus("y", ty)}, ${plus("x", tx * step_x)}, height, width);
% endfor
}
