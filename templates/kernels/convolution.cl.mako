<%namespace name="cl" file="shared.mako"/>\
<%
    plus, indent = cl.plus, cl.indent
    stored = cl.scalar(dtype)
    # Bytes are filtered as floats.
    real = "float" if stored == "uchar" else stored
    from_image = read_from == "image"
    index = f"{'int' if real == 'float' else 'long'}{vec}"
    radius = filter // 2
    staged = local_tile != "none"
    # Pixels in one load. A piece of 16 bytes is the widest access that a GPU has.
    piece = min(vec, 4 if real == "float" else 2) if window else vec
    aligned = window and width % piece == 0
    halo = -(-radius // piece) * piece if window else radius
    step_x = vec * group_x if strided else vec
    sums = [(ty, tx) for ty in range(tile_y) for tx in range(tile_x)]

    def widened(lanes, value):
        return value if stored == real else f"convert_{cl.vector(real, lanes)}({value})"

    def rounded(lanes, value):
        return value if stored == real else f"convert_{cl.vector(stored, lanes)}_sat_rte({value})"

    def read(lanes, pointer, as_piece=False):
        return widened(lanes, f"*(__global const stored_t *)({pointer})" if as_piece else cl.load(lanes, pointer))

    def part(name, first):
        return rounded(piece, cl.lanes_from(name, first, piece, vec))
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
//   read_from = ${read_from}: an image object has its own cache, and knows its edges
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

typedef ${stored} pixel_t;
typedef ${real} real;
typedef ${cl.vector(real, vec)} vec_t;
% if window:
typedef ${cl.vector(real, piece)} piece_t;
typedef ${cl.vector(stored, piece)} stored_t;
% endif
% if from_image:
#define SOURCE __read_only image2d_t
__constant sampler_t zero_outside = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
% else:
#define SOURCE __global const pixel_t *
% endif

real pixel(SOURCE image, int y, int x, int height, int width)
{
% if from_image:
    return read_image${"ui" if stored == "uchar" else "f"}(image, zero_outside, (int2)(x, y)).x;
% else:
    return y >= 0 && y < height && x >= 0 && x < width ? image[(size_t)y * width + x] : 0;
% endif
}
% if vec > 1 and not staged and (interior or not window):

vec_t pixels(SOURCE image, int y, int x, int height, int width)
{
  % if not from_image:
    if (y < 0 || y >= height)
        return 0;
    const long first = (long)y * width + x;
    if (first >= 0 && first + ${vec} <= (long)height * width) {
        // Lanes past the edge fall in the next or the previous row: safe to load, then masked.
        const ${index} column = x + (${index})(${", ".join(map(str, range(vec)))});
        return (column >= 0) & (column < width) ? ${read(vec, "image + first")} : (vec_t)0;
    }
  % endif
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

piece_t piece_at(SOURCE image, int y, int x, int height, int width)
{
  % if aligned and not from_image:
    // The width is a multiple of the piece, so a piece lies wholly inside or wholly outside.
    const bool inside = y >= 0 && y < height && x >= 0 && x < width;
    return inside ? ${read(piece, "image + (size_t)y * width + x", True)} : (piece_t)0;
  % else:
    return (piece_t)(${", ".join(f"pixel(image, y, {plus('x', i)}, height, width)" for i in range(piece))});
  % endif
}
% endif

void put(vec_t sum, __global pixel_t *out, int y, int x, int height, int width)
{
    if (y >= height || x >= width)
        return;
    __global pixel_t *target = out + (size_t)y * width + x;
% if vec == 1:
    *target = ${rounded(1, "sum")};
% elif aligned:
  % for first in range(0, vec, piece):
    ${f"if (x + {first} < width) " if first else ""}((__global stored_t *)target)[${first // piece}] = ${part("sum", first)};
  % endfor
% else:
    if (x + ${vec} <= width) {
        ${cl.store(vec, rounded(vec, "sum"), "target")};
    } else {
        pixel_t lanes[${vec}];
        ${cl.store(vec, rounded(vec, "sum"), "lanes")};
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
        if origin == "global":
            text = read(piece if whole_piece else vec, pointer, whole_piece and aligned)
        else:
            text = f"*(__local const piece_t *)({pointer})" if whole_piece else cl.load(vec, pointer)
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
v = (vec_t)(${", ".join(cl.lane(f"p{i // piece * piece}", i % piece, piece) for i in at)});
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
        value = read(lanes, pointer, aligned)
%>\
for (int r = get_local_id(1); r < BLOCK_H + 2 * RADIUS; r += ${group_y})
    for (int c = get_local_id(0) * ${lanes}; c < BLOCK_W + 2 * HALO; c += ${group_x * lanes})
        ${"*(__local piece_t *)(block + r * PITCH + c)" if window else "block[r * PITCH + c]"} = ${value};
</%def>\

__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void convolve(SOURCE ${"" if from_image else "restrict "}image, __${weights_in} ${"const " if weights_in == "global" else ""}real *restrict weights,
              __global pixel_t *restrict out, int height, int width)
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
${indent(capture(stage, False), 2)}\
    } else {
${indent(capture(stage, True), 2)}\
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
        __global const pixel_t *corner = image + top * pitch + left;
${indent(capture(add_filter, "global", unroll_x, window), 2)}\
        __global pixel_t *target = out + y * pitch + x;
    % for ty, tx in sums:
      % if aligned:
        % for first in range(0, vec, piece):
        *(__global stored_t *)(target + ${ty} * pitch + ${tx * step_x + first}) = ${part(f"sum{ty}_{tx}", first)};
        % endfor
      % else:
        ${cl.store(vec, rounded(vec, f"sum{ty}_{tx}"), f"target + {ty} * pitch + {tx * step_x}")};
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
