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
    # A GPU waits for each load of a loop in turn, and then the edges set the kernel's time.
    unrolls = device.kind != "cpu" and tile_y * filter <= 256
    or_cval = lambda outside, value: value if border else f"{outside} ? frame.cval : {value}"
    outputs = {"local": group * tile_x - 2 * halo}.get(family, group * tile_x)
%>\
// Filters an image with ${filter} taps along y and ${taps_x} along x. Its channels are interleaved.
//   family = ${family}: where one pass leaves its sums for the other
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   tile = ${tile_x} x ${tile_y}: vectors for each work-item
//   window = ${window}: each value of a row is loaded once, and shifted in registers
${images.definitions(vec)}

#define TAPS_Y ${filter}
#define TOP ${filter // 2}
#define ROWS ${tile_y + filter - 1}  // the rows that a tile reads
#define HALO ${halo * vec}
#define BLOCK_W ${outputs * vec}
#define IMAGE __global const pixel_t *image, frame_t frame, __constant real *along_y
#define FRAME int height, int width, real cval, long pitch, long out_pitch
#define SOURCE __global const pixel_t *
typedef ${cl.vector(real, piece)} piece_t;

${images.pixel()}\
<%images:repair filters="${ {'along_y': filter, 'along_x': taps_x} }" space="__constant" starts="${(tile_x, group * vec)}">\
for (int dx = 0; dx < ${taps_x}; dx++) {
    part_t column = 0;
    #pragma unroll 1
    for (int dy = 0; dy < TAPS_Y; dy++)
        column += along_y[dy] * tap(image, frame, y - TOP + dy, x - ${left} + dx * CHANNELS, along_y[dy] * along_x[dx]);
    sum += along_x[dx] * column;
}
</%images:repair>\

##
## Adds `value`, which belongs to the input row `r`, to each of the `sums` that needs it.
<%def name="add_row(r, value)">\
% for ty in rows:
  % if r == "r":
if ((uint)(r - ${ty}) < TAPS_Y)
    sums[${ty}] += along_y[r - ${ty}] * ${value};
  % elif 0 <= r - ty < filter:
sums[${ty}] ${"+=" if r > ty else "="} along_y[${r - ty}] * ${value};
  % endif
% endfor
</%def>\
##
## Sets `sums` at the edge. `read` declares `v`, from the `row` of the image.
<%def name="checked_rows(read, unrolls)">\
int rows[ROWS];
for (int r = 0; r < ROWS; r++)
    rows[r] = resolve(y - TOP + r, frame.height);
${" = ".join(f"sums[{ty}]" for ty in rows)} = 0;
#pragma unroll${"" if unrolls else " 1"}
for (int r = 0; r < ROWS; r++) {
    __global const pixel_t *row = image + ${"rows[r]" if border else "max(rows[r], 0)"} * frame.pitch;
${indent(read + capture(add_row, "r", "v"))}\
}
</%def>\
##
## Declares `name`: the filter along x, of the values that `lane(place)` gives.
<%def name="shifted(name, lane)">\
% for dx, at in enumerate(places):
${f"{name} +=" if dx else f"vec_t {name} ="} along_x[${dx}] * (vec_t)(${", ".join(map(lane, at))});
% endfor
</%def>\
##
## Filters the sums along y along x, and stores the outputs at the column `x`.
## `address(row, place)` points to one of those sums, counted from the start of the halo.
<%def name="along_x(space, address)">\
% if window:
  % for ty in rows:
    % for start in sorted({i // piece * piece for at in places for i in at}):
const piece_t p${ty}_${start} = *(${space} const piece_t *)(${address(ty, start)});
    % endfor
${shifted(f"sum{ty}", lambda i: cl.lane(f"p{ty}_{i // piece * piece}", i % piece, piece))}\
  % endfor
% else:
  % for dx, at in enumerate(places):
    % for ty in rows:
${f"sum{ty} +=" if dx else f"vec_t sum{ty} ="} along_x[${dx}] * ${cl.load(vec, address(ty, at[0]))};
    % endfor
  % endfor
% endif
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
% for ty in rows:
${images.watch(ty, f"sum{ty}")}\
% endfor
</%def>\
##
## Opens a block that runs for each of this work-item's vectors `i`, of `count` in its group.
<%def name="each_vector(count)">\
% if tile_x > 1:
    #pragma unroll 1
    for (int i = get_local_id(0); i < ${count}; i += ${group}) {
% else:
    if (get_local_id(0) < ${count}) {
        const int i = get_local_id(0);
% endif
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

% if family != "registers":
// Filters a vector that lies within the rows along y.
INLINE void filter_vector(IMAGE, int y, int x, vec_t *sums)
{
    if (y >= TOP && y - TOP + ROWS <= frame.height) {
        __global const pixel_t *corner = image + (y - TOP) * frame.pitch + x;
        vec_t v;
  % for r in range(tile_y + filter - 1):
        v = ${images.load(vec, f"corner + {r} * frame.pitch", True)};
${indent(capture(add_row, r, "v"), 2)}\
  % endfor
        return;
    }
${indent(capture(checked_rows, f"const vec_t v = {or_cval('rows[r] < 0', images.load(vec, 'row + x', True))};\n", unrolls))}\
}

// The same for one column, which may lie outside.
INLINE void filter_column(IMAGE, int y, int x, real *sums)
{
    x = column_of(x, frame.width);
${indent(capture(checked_rows, f"const real v = {or_cval('(rows[r] | x) < 0', 'row[x]')};\n", unrolls))}\
}

% endif
% if family == "two_passes":
// Each row of `halfway` has its halo, so the second pass knows no border.
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void filter_columns(__global const pixel_t *restrict image, __constant real *restrict along_y,
                    __global real *restrict halfway, FRAME)
{
${locate("image")}\
    const long length = whole_width + 2 * HALO;
    const int x = block_x + get_local_id(0) * ${vec} - HALO;
    halfway += (long)band * ${tile_y} * length + x + HALO;
    if (x >= 0 && x + ${vec} <= width) {
        vec_t sums[${tile_y}];
        filter_vector(image, frame, along_y, y, x, sums);
  % for ty in rows:
    % for first in range(0, vec, piece):
        *(__global piece_t *)(halfway + ${ty} * length + ${first}) = ${cl.lanes_from(f"sums[{ty}]", first, piece, vec)};
    % endfor
  % endfor
    } else if (x < whole_width + HALO) {
        #pragma unroll 1
        for (int i = 0; i < ${vec}; i++) {
            real sums[${tile_y}];
            filter_column(image, frame, along_y, y, x + i, sums);
  % for ty in rows:
            halfway[${ty} * length + i] = sums[${ty}];
  % endfor
        }
    }
}

__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void filter_rows(__global const pixel_t *restrict image, __constant real *restrict along_y,
                 __global const real *restrict halfway, __constant real *restrict along_x,
                 __global out_t *restrict out, FRAME)
{
${locate("image", "out")}\
    const long length = whole_width + 2 * HALO;
    const int x = block_x + get_local_id(0) * ${vec};
    if (x >= width)
        return;
    __global const real *source = halfway + (long)band * ${tile_y} * length + x;
    vec_t total = 0;
${indent(capture(along_x, "__global", lambda ty, place: f"source + {ty} * length + {place}"))}\
${indent(images.check("along_y, along_x"))}\
}
% else:
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void filter_both(__global const pixel_t *restrict image, __constant real *restrict along_y,
                 __constant real *restrict along_x, __global out_t *restrict out, FRAME)
{
${locate("image", "out")}\
  % if family == "local":
<%
    slots, run = group * tile_x, piece if window else vec

    def slot(ty, place):
        """With a window, like pieces of all vectors are adjacent, so that no banks conflict."""
        if window:
            return f"tile + {ty * slots * vec + place % vec * slots} + (i + {place // vec}) * {piece}"
        return f"tile + {ty * slots * vec + place} + i * {vec}"
%>\
    __local real tile[${tile_y * slots * vec}] __attribute__((aligned(${vec * (4 if real == "float" else 8)})));
    const int vectors = min(BLOCK_W, whole_width - block_x) / ${vec};
${each_vector(plus("vectors", 2 * halo))}\
        const int x = block_x + i * ${vec} - HALO;
        if (x >= 0 && x + ${vec} <= width) {
            vec_t sums[${tile_y}];
            filter_vector(image, frame, along_y, y, x, sums);
    % for ty in rows:
      % for first in range(0, vec, run):
            *(__local ${"piece_t" if window else "vec_t"} *)(${slot(ty, first)}) = ${cl.lanes_from(f"sums[{ty}]", first, run, vec)};
      % endfor
    % endfor
        }
    }

    // The work-items share the columns that are left: those before the row, and those at its end.
    const int before = max(${left} - block_x, 0), end = max(width / ${vec} * ${vec}, block_x - ${left});
    #pragma unroll 1
    for (int i = (int)get_local_id(0) - before; i < min(width, block_x + BLOCK_W) + ${left} - end || i < 0; i += ${group}) {
        const int x = i < 0 ? i : end + i;
        const uint place = x - block_x + HALO;
        real sums[${tile_y}];
        filter_column(image, frame, along_y, y, x, sums);
    % for ty in rows:
        tile[${ty * slots * vec} + ${f"place % {vec} / {run} * {run * slots} + place / {vec} * {run} + place % {run}" if run < vec else "place"}] = sums[${ty}];
    % endfor
    }
    % if group > 1:
    barrier(CLK_LOCAL_MEM_FENCE);
    % endif

    vec_t total = 0;
${each_vector("vectors")}\
        const int x = block_x + i * ${vec};
${indent(capture(along_x, "__local", slot), 2)}\
    }
${indent(images.check("along_y, along_x", f"block_x + get_local_id(0) * {vec}", "min(width, block_x + BLOCK_W)"))}\
  % else:
<%
    count = 1 + 2 * halo
    across = capture(shifted, "v", lambda i: cl.lane(f"v{i // vec}", i % vec, vec))
    lane = lambda i: or_cval(f"(rows[r] | columns[{i}]) < 0", f"(real)row[columns[{i}]]")
    gathered = (f"const vec_t v{j} = (vec_t)({', '.join(map(lane, range(j * vec, (j + 1) * vec)))});\n" for j in range(count))
%>\
    // Each row is filtered along x first, so that all sums stay in registers.
    const int x = block_x + get_local_id(0) * ${vec};
    vec_t sums[${tile_y}], total = 0;
    if (y >= TOP && y - TOP + ROWS <= height && x >= HALO && x + ${vec} + HALO <= width) {
        __global const pixel_t *corner = image + (y - TOP) * frame.pitch + x - HALO;
    % for r in range(tile_y + filter - 1):
        {
      % for j in range(count):
            const vec_t v${j} = ${images.load(vec, plus(f"corner + {r} * frame.pitch", j * vec), True)};
      % endfor
${indent(across + capture(add_row, r, "v"), 3)}\
      % if r >= filter - 1:
${indent(images.store(f"sums[{r - filter + 1}]", f"out + ({plus('y', r - filter + 1)}) * frame.out_pitch + x"), 3)}\
${indent(images.watch(r - filter + 1, f"sums[{r - filter + 1}]"), 3)}\
      % endif
        }
    % endfor
    } else if (x < width) {
        int columns[${count * vec}];
        for (int i = 0; i < ${count * vec}; i++)
            columns[i] = column_of(x - HALO + i, width);
${indent(capture(checked_rows, "".join(gathered) + across, False), 2)}\
    % for ty in rows:
        put(sums[${ty}], out, frame, ${plus("y", ty)}, x);
${indent(images.watch(ty, f"sums[{ty}]"), 2)}\
    % endfor
    }
${indent(images.check("along_y, along_x"))}\
  % endif
}
% endif
