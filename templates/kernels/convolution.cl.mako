<%namespace name="cl" file="shared.mako"/>\
<%namespace name="images" file="images.mako"/>\
<%
    plus, indent = cl.plus, cl.indent
    real = "double" if dtype.name == "float64" else "float"
    from_image = read_from == "image"
    index = "int" if real == "float" else "long"
    columns_of_filter = filter_width or filter
    # The elements from a filter's first column to its centre, and to its last column.
    left, span = columns_of_filter // 2 * channels, (columns_of_filter - 1) * channels
    staged = local_tile != "none"
    # Elements in one load. A piece of 16 bytes is the widest access that a GPU has.
    piece = min(vec, 4 if real == "float" else 2) if window else vec
    halo = -(-left // piece) * piece if window else left
    step_x = vec * group_x if strided else vec
    sums = [(ty, tx) for ty in range(tile_y) for tx in range(tile_x)]
    read = images.load
    weights_space = "__global const" if weights_in == "global" else "__constant"
    edge_in_vectors = vec > 1 and device.kind == "cpu"
    is_inside = f"top >= 0 && y + {tile_y} + TOP <= height && x >= HALO && x + {(tile_x - 1) * step_x + vec} + HALO <= width"
%>\
// Correlates an image with a ${filter} x ${columns_of_filter} filter. Its channels are interleaved.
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
${images.definitions(vec, piece)}

#define FILTER_H ${filter}
#define FILTER_W ${columns_of_filter}
#define TOP ${filter // 2}
#define LEFT ${left}
#define HALO ${halo}  // columns loaded on either side of the outputs
#define BLOCK_W ${group_x * tile_x * vec}
#define BLOCK_H ${group_y * tile_y}
% if staged:
#define PITCH (BLOCK_W + 2 * HALO + ${(piece if window else 1) if local_tile == "padded" else 0})
% endif
% if window:
typedef ${cl.vector(real, piece)} piece_t;
% endif
% if from_image:
#define SOURCE __read_only image2d_t
__constant sampler_t zero_outside = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP | CLK_FILTER_NEAREST;
% else:
#define SOURCE __global const pixel_t *
% endif

${images.pixel(from_image)}\
% if vec > 1 and not staged and (edge_in_vectors or not (interior or window)):

vec_t pixels(SOURCE image, frame_t frame, int y, int x, real outside)
{
  % if border and not from_image:
    if (x >= 0 && x + ${vec} <= frame.width)
        return ${read(vec, "image + ROW(resolve(y, frame.height)) + x", False)};
  % elif not from_image:
    if (y < 0 || y >= frame.height)
        return outside;
    const long first = y * frame.pitch + x;
    if (first >= 0 && first + ${vec} <= (frame.height - 1) * frame.pitch + frame.width) {
        // Lanes past the edge fall in the next or the previous row: safe to load, then masked.
        const ${index}${vec} column = x + (${index}${vec})(${", ".join(map(str, range(vec)))});
        return (column >= 0) & (column < frame.width) ? ${read(vec, "image + first", False)} : (vec_t)outside;
    }
  % endif
  % if vec <= 4:
    return (vec_t)(${", ".join(f"pixel(image, frame, y, {plus('x', i)}, outside)" for i in range(vec))});
  % else:
    real lanes[${vec}];
    #pragma unroll 1
    for (int i = 0; i < ${vec}; i++)
        lanes[i] = pixel(image, frame, y, x + i, outside);
    return ${cl.load(vec, "lanes")};
  % endif
}
% endif
% if window and (staged or not interior):

piece_t piece_at(SOURCE image, frame_t frame, int y, int x, real outside)
{
  % if not from_image and not border and width * channels % piece == 0:
    // The width is a multiple of the piece, so a piece lies wholly inside or wholly outside.
    const bool inside = y >= 0 && y < frame.height && x >= 0 && x < frame.width;
    return inside ? ${read(piece, "image + ROW(y) + x", True)} : (piece_t)outside;
  % elif not border:
    return (piece_t)(${", ".join(f"pixel(image, frame, y, {plus('x', i)}, outside)" for i in range(piece))});
  % else:
    % if not from_image:
    if (x >= 0 && x + ${piece} <= frame.width)
        return ${read(piece, "image + resolve(y, frame.height) * frame.pitch + x", True)};
    % endif
    real lanes[${piece}];
    #pragma unroll 1
    for (int i = 0; i < ${piece}; i++)
        lanes[i] = pixel(image, frame, y, x + i, outside);
    return ${cl.load(piece, "lanes")};
  % endif
}
% endif
<%images:repair filters="${ {'weights': 'FILTER_H * FILTER_W'} }" space="${weights_space}" starts="${(tile_x, step_x)}" from_image="${from_image}">\
for (int dy = 0; dy < FILTER_H; dy++) {
    #pragma unroll 1
    for (int dx = 0; dx < FILTER_W; dx++) {
        const real weight = weights[dy * FILTER_W + dx];
        if (weight != 0)
            sum += weight * tap(image, frame, y - TOP + dy, x - LEFT + dx * CHANNELS, weight);
    }
}
</%images:repair>\
##
<%def name="check()">\
% for ty, tx in sums:
${images.watch(ty, f"sum{ty}_{tx}")}\
% endfor
${images.check("weights")}\
</%def>\
##
## One load, `row` and `column` away from the work-item's first output. Both count from the
## filter's corner. `origin` is "checked", "global" or "local".
<%def name="fetch(origin, row, column, whole_piece=False)">\
<%
    if origin == "checked":
        function = "piece_at" if whole_piece else "pixels" if vec > 1 else "pixel"
        text = f"{function}(image, frame, top + {row}, left + {column}, 0)"
    else:
        pointer = f"corner + {row} * {'PITCH' if origin == 'local' else 'frame.pitch'} + {column}"
        if origin == "global":
            text = read(piece if whole_piece else vec, pointer, whole_piece)
        else:
            text = f"*(__local const piece_t *)({pointer})" if whole_piece else cl.load(vec, pointer)
%>${text}</%def>\
##
## Adds one image row to the sums. `uses` pairs each tile row with the filter row that it needs.
<%def name="add_row(origin, row, uses)">\
% if window:
<%
    skew = halo - left
    starts = sorted({
        (tx * step_x + skew + offset) // piece * piece
        for tx in range(tile_x) for offset in {dx * channels + i for dx in range(columns_of_filter) for i in range(vec)}
    })
%>\
  % for start in starts:
const piece_t p${start} = ${fetch(origin, row, f"({start - skew})" if start < skew else start - skew, True)};
  % endfor
% endif
% for dx in range(columns_of_filter) if unroll_x else ["dx"]:
  % for tx in range(tile_x):
    % if window:
<% at = [tx * step_x + skew + dx * channels + i for i in range(vec)] %>\
v = (vec_t)(${", ".join(cl.lane(f"p{i // piece * piece}", i % piece, piece) for i in at)});
    % else:
v = ${fetch(origin, row, plus("dx * CHANNELS", tx * step_x) if dx == "dx" else dx * channels + tx * step_x)};
    % endif
    % for ty, dy in uses:
sum${ty}_${tx} += weights[${dy} * FILTER_W + ${dx}] * v;
    % endfor
  % endfor
% endfor
</%def>\
##
## Adds the whole filter. With its rows written out, one load serves every tile row that needs it.
<%def name="add_filter(origin)">\
<%
    if unroll_y:
        rows = [
            (r, [(ty, r - ty) for ty in range(tile_y) if 0 <= r - ty < filter])
            for r in range(tile_y + filter - 1)
        ]
    else:
        rows = [(f"(dy + {ty})" if ty else "dy", [(ty, "dy")]) for ty in range(tile_y)]
    body = ""
    for row, uses in rows:
        text = capture(add_row, origin, row, uses)
        body += "{\n" + indent(text) + "}\n" if window else text
    for name, end in [("dx", "FILTER_W")] * (not unroll_x) + [("dy", "FILTER_H")] * (not unroll_y):
        body = f"for (int {name} = 0; {name} < {end}; {name}++) {{\n" + indent(body) + "}\n"
%>${body}</%def>\
##
<%def name="stage(checked)">\
<%
    lanes = piece if window else 1
    if checked:
        value = f"{'piece_at' if window else 'pixel'}(image, frame, block_y - TOP + r, block_x - HALO + c, cval)"
    else:
        pointer = "image + (block_y - TOP + r) * frame.pitch + block_x - HALO + c"
        value = read(lanes, pointer, window)
%>\
for (int r = get_local_id(1); r < BLOCK_H + FILTER_H - 1; r += ${group_y})
    for (int c = get_local_id(0) * ${lanes}; c < BLOCK_W + 2 * HALO; c += ${group_x * lanes})
        ${"*(__local piece_t *)(block + r * PITCH + c)" if window else "block[r * PITCH + c]"} = ${value};
</%def>\
##
## Adds the whole filter, with checks. Few work-items do this, so short code matters more than fast code.
<%def name="at_the_edge()">\
#pragma unroll 1
for (int r = 0; r < ${tile_y} + FILTER_H - 1; r++) {
% if edge_in_vectors and not border:
    #pragma unroll 1
    for (int dx = 0; dx < FILTER_W; dx++) {
  % for tx in range(tile_x):
        v = pixels(image, frame, top + r, ${plus("left + dx * CHANNELS", tx * step_x)}, cval);
    % for ty in range(tile_y):
        if ((uint)(r - ${ty}) < FILTER_H)
            sum${ty}_${tx} += weights[(r - ${ty}) * FILTER_W + dx] * v;
    % endfor
  % endfor
    }
% else:
<% step = vec if edge_in_vectors else 1 %>\
    // Each pixel's index is found once for the whole row.
    real line[${tile_x}][${vec + -(-span // step) * step}];
    for (int tx = 0; tx < ${tile_x}; tx++)
        for (int i = 0; i < ${vec + span}; i += ${step})
            ${cl.store(step, f"pixel{'s' * (step > 1)}(image, frame, top + r, left + tx * {step_x} + i, cval)", "line[tx] + i")};
  % for ty in range(tile_y):
    if ((uint)(r - ${ty}) < FILTER_H) {
    % if device.kind == "cpu" or not interior or tile_x * tile_y * vec * columns_of_filter > 512:
        #pragma unroll 1
    % endif
        for (int dx = 0; dx < FILTER_W; dx++) {
    % for tx in range(tile_x):
            sum${ty}_${tx} += weights[(r - ${ty}) * FILTER_W + dx] * ${cl.load(vec, f"line[{tx}] + dx * CHANNELS")};
    % endfor
        }
    }
  % endfor
% endif
}
</%def>\
##
<%def name="put_all()">\
% for ty, tx in sums:
put(sum${ty}_${tx}, out, frame, ${plus("y", ty)}, ${plus("x", tx * step_x)});
% endfor
${check()}\
</%def>\

__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void convolve(SOURCE ${"" if from_image else "restrict "}image, ${weights_space} real *restrict weights,
              __global out_t *restrict out, int height, int width, real cval, long pitch, long out_pitch)
{
${images.frame()}\
% if batch > 1:
    // Frames are numbered along x, because NVIDIA allows few groups along the other axes.
    const uint across = (width + BLOCK_W - 1) / BLOCK_W, number = (uint)get_group_id(0) / across;
    const int block_x = (uint)get_group_id(0) % across * BLOCK_W, block_y = get_group_id(1) * BLOCK_H;
    image += (long)number * height * frame.pitch;
    out += (long)number * height * frame.out_pitch;
% else:
    const int block_x = get_group_id(0) * BLOCK_W, block_y = get_group_id(1) * BLOCK_H;
% endif
    const int x = block_x + get_local_id(0) * ${vec if strided else vec * tile_x};
    const int y = block_y + get_local_id(1) * ${tile_y};
    vec_t v, total = 0;
% for ty in range(tile_y):
    vec_t ${", ".join(f"sum{ty}_{tx} = 0" for tx in range(tile_x))};
% endfor

% if staged:
    __local real block[(BLOCK_H + FILTER_H - 1) * PITCH] __attribute__((aligned(16)));
  % if interior:
    if (block_y >= TOP && block_y + BLOCK_H + TOP <= height
        && block_x >= HALO && block_x + BLOCK_W + HALO <= width) {
${indent(capture(stage, False), 2)}\
    } else {
${indent(capture(stage, True), 2)}\
    }
  % else:
${indent(capture(stage, True))}\
  % endif
    barrier(CLK_LOCAL_MEM_FENCE);

    __local const real *corner = block + (y - block_y) * PITCH + x - block_x + HALO - LEFT;
${indent(capture(add_filter, "local"))}\
% else:
    if (y >= height || x >= width)
        return;
    const int top = y - TOP, left = x - LEFT;
  % if interior:
    if (${is_inside}) {
        __global const pixel_t *corner = image + top * frame.pitch + left;
${indent(capture(add_filter, "global"), 2)}\
        __global out_t *target = out + y * frame.out_pitch + x;
    % for ty, tx in sums:
${indent(images.store(f"sum{ty}_{tx}", f"target + {ty} * frame.out_pitch + {tx * step_x}"), 2)}\
    % endfor
    % if dtype.kind == "f":
${indent(capture(check), 2)}\
    % endif
        return;
    }

${indent(capture(at_the_edge))}\
  % else:
    % if not border:
    // The loads below give zeros outside the image, which costs a GPU nothing.
    if (cval != 0 && !(${is_inside})) {
${indent(capture(at_the_edge) + capture(put_all), 2)}\
        return;
    }
    % endif
${indent(capture(add_filter, "checked"))}\
  % endif
% endif

${indent(capture(put_all))}\
}
