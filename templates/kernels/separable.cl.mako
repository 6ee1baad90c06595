<%namespace name="cl" file="shared.mako"/>\
<%namespace name="images" file="images.mako"/>\
<%
    plus, indent = cl.plus, cl.indent
    real = "double" if dtype.name == "float64" else "float"
    taps_x = filter_width or filter
    left = taps_x // 2 * channels
    # The vectors on either side of the outputs that the pass along x reads.
    halo = -(-left // vec)
    piece = min(vec, 4 if real == "float" else 2)
    rows = range(tile_y)
    # Where each tap of each lane lies, counted from the start of the halo.
    places = [[halo * vec - left + dx * channels + i for i in range(vec)] for dx in range(taps_x)]
    outputs = {"local": group * tile_x - 2 * halo}.get(family, group * tile_x)
%>\
// Filters an image with ${filter} taps along y, and then with ${taps_x} along x. Its channels are interleaved.
//   family = ${family}: where the sums along y wait for the pass along x
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   tile = ${tile_x} x ${tile_y}: vectors for each work-item
//   window = ${window}: each sum along y is loaded once, and shifted in registers
${images.definitions(vec)}

#define TAPS_Y ${filter}
#define HALO ${halo * vec}
#define BLOCK_W ${outputs * vec}
#define FRAME int height, int width, real cval, long pitch, long out_pitch
typedef ${cl.vector(real, piece)} piece_t;

// A vector at the edge, with the index of each lane's column.
vec_t gather(__global const pixel_t *image, frame_t frame, int y, const int *columns)
{
    const int row = resolve(y, frame.height);
% if not border:
    if (row < 0)
        return frame.cval;
% endif
    image += row * frame.pitch;
<% lane = lambda i: f"widened(image[columns[{i}]])" if border else f"columns[{i}] < 0 ? frame.cval : widened(image[columns[{i}]])" %>\
    return (vec_t)(${", ".join(map(lane, range(vec)))});
}
##
## Declares `down{row}_{j}`: the sums along y of `count` vectors from the column `first` on.
<%def name="along_y(count)">\
<% each = range(count) %>\
% for ty in rows:
vec_t ${", ".join(f"down{ty}_{j} = 0" for j in each)};
% endfor
const int top = y - ${filter // 2};
if (top >= 0 && top + ${tile_y + filter - 1} <= height && first >= 0 && first + ${count * vec} <= width) {
    __global const pixel_t *corner = image + top * frame.pitch + first;
    vec_t v;
% for r in range(tile_y + filter - 1):
  % for j in each:
    v = ${images.load(vec, plus(f"corner + {r} * frame.pitch", j * vec), True)};
    % for ty in (ty for ty in rows if 0 <= r - ty < filter):
    down${ty}_${j} ${"+=" if r > ty else "="} along_y[${r - ty}] * v;
    % endfor
  % endfor
% endfor
} else {
    // Few work-items come here, so short code matters more than fast code.
    int columns[${count * vec}];
    for (int i = 0; i < ${count * vec}; i++)
        columns[i] = column_of(first + i, width);
    #pragma unroll ${1 if device.kind == "cpu" else max(16 // (count * vec), 1)}
    for (int r = 0; r < ${tile_y + filter - 1}; r++) {
% for j in each:
        const vec_t v${j} = gather(image, frame, top + r, ${plus("columns", j * vec)});
% endfor
% for ty in rows:
        if ((uint)(r - ${ty}) < TAPS_Y) {
  % for j in each:
            down${ty}_${j} += along_y[r - ${ty}] * v${j};
  % endfor
        }
% endfor
    }
}
</%def>\
##
## Stores the outputs at the column `x`. Their halo starts at `source`, in that address space.
<%def name="along_x(space, pitch)">\
% if window:
  % for ty in rows:
{
    % for start in sorted({i // piece * piece for at in places for i in at}):
    const piece_t p${start} = *(${space} const piece_t *)(source + ${ty} * ${pitch} + ${start});
    % endfor
${indent(capture(shifted, ty, "x", lambda i: cl.lane(f"p{i // piece * piece}", i % piece, piece)))}\
}
  % endfor
% else:
  % for dx, at in enumerate(places):
    % for ty in rows:
${f"sum{ty} +=" if dx else f"vec_t sum{ty} ="} along_x[${dx}] * ${cl.load(vec, f"source + {ty} * {pitch} + {at[0]}")};
    % endfor
  % endfor
if (y + ${tile_y} <= height && x + ${vec} <= width) {
    __global out_t *target = out + y * frame.out_pitch + x;
  % for ty in rows:
${indent(images.store(f"sum{ty}", f"target + {ty} * frame.out_pitch"))}\
  % endfor
} else {
  % for ty in rows:
    put(sum${ty}, out, frame, ${plus("y", ty)}, x);
  % endfor
}
% endif
</%def>\
##
## The same for one vector of one row, whose sums along y are in registers.
<%def name="shifted(ty, column, lane)">\
% for dx, at in enumerate(places):
${"sum +=" if dx else "vec_t sum ="} along_x[${dx}] * (vec_t)(${", ".join(map(lane, at))});
% endfor
put(sum, out, frame, ${plus("y", ty)}, ${column});
</%def>\
##
## Declares `y`, `block_x` and `band`, and moves `arrays` to the group's frame.
<%def name="locate(*arrays)">\
${images.frame()}\
    const int whole_width = (width + ${vec - 1}) / ${vec} * ${vec};
    // Groups are numbered along x alone, because NVIDIA allows few along the other axes.
    const uint across = (whole_width${" + 2 * HALO" * (family == "two_passes")} + BLOCK_W - 1) / BLOCK_W, band = (uint)get_group_id(0) / across;
    const int block_x = (uint)get_group_id(0) % across * BLOCK_W;
% if batch > 1:
    const uint bands = (height + ${tile_y - 1}) / ${tile_y};
    const int y = band % bands * ${tile_y};
  % for name in arrays:
    ${name} += (long)(band / bands) * height * frame.${"out_" * (name == "out")}pitch;
  % endfor
% else:
    const int y = band * ${tile_y};
% endif
</%def>\

% if family == "two_passes":
// Each row of `halfway` has its halo, so the second pass knows no border.
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void filter_columns(__global const pixel_t *restrict image, __constant real *restrict along_y,
                    __global real *restrict halfway, FRAME)
{
${locate("image")}\
    const long length = whole_width + 2 * HALO;
    const int x = block_x + get_local_id(0) * ${vec}, first = x - HALO;
    if (x >= length)
        return;
${indent(capture(along_y, 1))}\
    halfway += (long)band * ${tile_y} * length + x;
  % for ty in rows:
    % for first in range(0, vec, piece):
    *(__global piece_t *)(halfway + ${ty} * length + ${first}) = ${cl.lanes_from(f"down{ty}_0", first, piece, vec)};
    % endfor
  % endfor
}

__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void filter_rows(__global const real *restrict halfway, __constant real *restrict along_x,
                 __global out_t *restrict out, FRAME)
{
${locate("out")}\
    const long length = whole_width + 2 * HALO;
    const int x = block_x + get_local_id(0) * ${vec};
    if (x >= width)
        return;
    __global const real *source = halfway + (long)band * ${tile_y} * length + x;
${indent(capture(along_x, "__global", "length"))}\
}
% else:
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void filter_both(__global const pixel_t *restrict image, __constant real *restrict along_y,
                 __constant real *restrict along_x, __global out_t *restrict out, FRAME)
{
${locate("image", "out")}\
  % if family == "local":
    __local vec_t tile[${tile_y}][${group * tile_x}];
    const int vectors = min(BLOCK_W, whole_width - block_x) / ${vec};
    #pragma unroll 1
    for (int i = get_local_id(0); i < vectors + ${2 * halo}; i += ${group}) {
        const int first = block_x + i * ${vec} - HALO;
${indent(capture(along_y, 1), 2)}\
    % for ty in rows:
        tile[${ty}][i] = down${ty}_0;
    % endfor
    }
    % if group > 1:
    barrier(CLK_LOCAL_MEM_FENCE);
    % endif
    #pragma unroll 1
    for (int i = get_local_id(0); i < vectors; i += ${group}) {
        const int x = block_x + i * ${vec};
        __local const real *source = (__local const real *)tile + i * ${vec};
${indent(capture(along_x, "__local", group * tile_x * vec), 2)}\
    }
  % else:
    const int x = block_x + get_local_id(0) * ${tile_x * vec}, first = x - HALO;
    if (x >= width)
        return;
${indent(capture(along_y, tile_x + 2 * halo))}\
    % for ty in rows:
      % for tx in range(tile_x):
    {
${indent(capture(shifted, ty, plus("x", tx * vec), lambda i: cl.lane(f"down{ty}_{tx + i // vec}", i % vec, vec)), 2)}\
    }
      % endfor
    % endfor
  % endif
}
% endif
