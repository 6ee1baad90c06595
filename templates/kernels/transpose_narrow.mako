<%namespace name="cl" file="shared.mako"/>\
<%
    side, length = min(height, width), max(height, width)
    aligned = length % min(vec, 16 // dtype.itemsize) == 0
    # With few columns, the input is interleaved and the output is in planes. With few rows, the reverse.
    to_planes = width <= height
%>\
// Transposes a matrix with ${side} ${"columns" if to_planes else "rows"}, such as the channels of an image.
//   vec = ${vec}: places along the long side that a work-item shuffles in its registers
//   group = ${group_x * group_y}: work-items in a group
//   streaming = ${streaming}: stores bypass the caches, where the compiler can ask for that
${cl.types(dtype, vec)}

#define SIDE ${side}

${cl.reader("get", dtype, vec, aligned or to_planes)}

${cl.writer("put", dtype, vec, aligned or not to_planes, streaming)}

__kernel __attribute__((reqd_work_group_size(${group_x}, ${group_y}, 1)))
void transpose(__global const real *restrict a, __global real *restrict out, int height, int width)
{
    const long length = ${"height" if to_planes else "width"};
    const long first = ((get_group_id(0) * ${group_y} + get_local_id(1)) * ${group_x} + get_local_id(0)) * ${vec};
    if (first + ${vec} <= length) {
% for i in range(side):
        const vec_t v${i} = get(a + ${cl.plus("first * SIDE", i * vec) if to_planes else f"{i} * length + first"});
% endfor
% for i in range(side):
  % if to_planes:
<% lanes = [divmod(place * side + i, vec) for place in range(vec)] %>\
        put((vec_t)(${", ".join(cl.lane(f"v{v}", lane, vec) for v, lane in lanes)}), out + ${i} * length + first);
  % else:
<% lanes = [divmod(i * vec + lane, side) for lane in range(vec)] %>\
        put((vec_t)(${", ".join(cl.lane(f"v{v}", place, vec) for place, v in lanes)}), out + ${cl.plus("first * SIDE", i * vec)});
  % endif
% endfor
    } else {
        for (long place = first; place < length; place++)
            for (int i = 0; i < SIDE; i++)
                ${"out[i * length + place] = a[place * SIDE + i]" if to_planes else "out[place * SIDE + i] = a[i * length + place]"};
    }
}
