<%namespace name="cl" file="shared.mako"/>\
<%
    piece = min(vec, 16 // dtype.itemsize)
    staged = local_tile != "none"
    step_x, step_y = group_x * vec, group_y * (1 if staged else vec)
    moves = tile // step_x * (tile // step_y) * (1 if staged else vec)
    unroll = "#pragma unroll" + ("" if moves * vec <= 128 else " 1")
%>\
// Transposes a matrix, a square tile for each group.
//   vec = ${vec}: elements in a vector
//   tile = ${tile}: the tile's edge
//   group = ${group_x} x ${group_y}: work-items in a group
//   local_tile = ${local_tile}: the tile turns in local memory, or else in registers, vec x vec at a time
//   coalesce = ${coalesce}: the side on which neighbouring work-items touch neighbouring memory
//   order = ${order}: the way in which groups walk over the tiles
//   streaming = ${streaming}: stores bypass the caches, where the compiler can ask for that
${cl.types(dtype, vec)}

#define TILE ${tile}

${cl.reader("get", dtype, vec, width % piece == 0)}

${cl.writer("put", dtype, vec, height % piece == 0, streaming)}
##
## Runs its body for each of the work-item's places in the tile: `fast` follows the group's x.
<%def name="over_tile(fast, slow)">\
        ${unroll}
        for (int j = 0; j < TILE; j += ${step_y}) {
            ${unroll}
            for (int i = 0; i < TILE; i += ${step_x}) {
                const int ${fast} = i + get_local_id(0) * ${vec}, ${slow} = j + get_local_id(1) * ${step_y // group_y};\
${cl.indent(capture(caller.body).rstrip(), 4)}
            }
        }\
</%def>

__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void transpose(__global const real *restrict a, __global real *restrict out, int height, int width)
{
    const uint index = get_group_id(0), down = (height + TILE - 1) / TILE, across = (width + TILE - 1) / TILE;
% if order == "rows":
    const int top = index / across * TILE, left = index % across * TILE;
% elif order == "columns":
    const int top = index % down * TILE, left = index / down * TILE;
% else:
    const int top = index % down * TILE, left = (index / down + index % down) % across * TILE;
% endif
    __global const real *from = a + (size_t)top * width + left;
    __global real *to = out + (size_t)left * height + top;
    const int rows = min(TILE, height - top), columns = min(TILE, width - left);
    const bool whole = rows == TILE && columns == TILE;

% if staged:
    __local real staged[TILE][TILE${" + 1" if local_tile == "padded" else ""}];
    if (whole) {
<%call expr="over_tile('x', 'y')">
const vec_t row = get(from + (size_t)y * width + x);
  % for i in range(vec):
staged[y][${cl.plus("x", i)}] = ${cl.lane("row", i, vec)};
  % endfor
</%call>
    } else {
        for (int y = get_local_id(1); y < rows; y += ${group_y})
            for (int x = get_local_id(0); x < columns; x += ${group_x})
                staged[y][x] = from[(size_t)y * width + x];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (whole) {
<%call expr="over_tile('y', 'x')">
put((vec_t)(${", ".join(f"staged[{cl.plus('y', i)}][x]" for i in range(vec))}), to + (size_t)x * height + y);
</%call>
% else:
    if (whole) {
<%call expr="over_tile(*('xy' if coalesce == 'reads' else 'yx'))">
  % for i in range(vec):
const vec_t r0_${i} = get(from + (size_t)(${cl.plus("y", i)}) * width + x);
  % endfor
<% turns = vec.bit_length() - 1 %>\
  % if turns:
// Rows turn into columns when even and odd lanes are parted, once for each doubling of vec.
  % endif
  % for turn in range(turns):
    % for i in range(vec):
<% side, pair = ("even", "odd")[2 * i // vec], 2 * i % vec %>\
const vec_t r${turn + 1}_${i} = (vec_t)(r${turn}_${pair}.${side}, r${turn}_${pair + 1}.${side});
    % endfor
  % endfor
  % for i in range(vec):
put(r${turns}_${i}, to + (size_t)(${cl.plus("x", i)}) * height + y);
  % endfor
</%call>
% endif
    } else {
        for (int x = get_local_id(1); x < columns; x += ${group_y})
            for (int y = get_local_id(0); y < rows; y += ${group_x})
                to[(size_t)x * height + y] = ${"staged[y][x]" if staged else "from[(size_t)y * width + x]"};
    }
}
