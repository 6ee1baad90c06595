## What `gemm` and `tuner.reduce` share: vectors of columns, and sums over a group and over parts.
<%namespace name="cl" file="shared.mako"/>
<%! import numpy as np %>

## Declares `real`, in which sums are made, its vector `vec_t`, and `stored`, which arrays hold.
<%def name="types(dtype, lanes)" buffered="True">\
${cl.types(np.result_type(dtype, "f4"), lanes)}
typedef ${"half" if dtype.itemsize == 2 else "real"} stored;\
</%def>

## `aligned` promises whole pieces. Only a GPU gains from that, so a CPU needs fewer programs.
<%def name="load(dtype, lanes, pointer, aligned=False)" buffered="True">\
<% pieces = max(1, lanes * dtype.itemsize // 16) %>\
% if dtype.name == "float16":
vload${"a" * (aligned and lanes == 4)}_half${lanes if lanes > 1 else ""}(0, ${pointer})\
% elif aligned and lanes > 1 and device.kind != "cpu":
<% piece = cl.vector(cl.scalar(dtype), lanes // pieces) %>\
(${cl.vector(cl.scalar(dtype), lanes)})(${", ".join(f"((__global const {piece} *)({pointer}))[{i}]" for i in range(pieces))})\
% else:
${cl.load(lanes, pointer)}\
% endif
</%def>

<%def name="store(dtype, lanes, value, pointer, aligned=False)" buffered="True">\
% if dtype.name == "float16":
vstore_half${lanes if lanes > 1 else ""}(${value}, 0, ${pointer})\
% elif aligned and 1 < lanes <= 16 // dtype.itemsize and device.kind != "cpu":
*(__global ${cl.vector(cl.scalar(dtype), lanes)} *)(${pointer}) = ${value}\
% else:
${cl.store(lanes, value, pointer)}\
% endif
</%def>

## Defines `START` and `get_columns`, which read vectors from rows of `width` elements.
<%def name="column_reader(dtype, lanes, width, transposed=False)" buffered="True">\
// The last vector of a row moves left until it fits, so that the inner loop needs no checks.
#define START(column, width) max(min(column, (width) - ${lanes}), 0)

vec_t get_columns(__global const stored *from, int width${", long pitch" * transposed})
{
% if transposed or width < lanes:
<% at = lambda i: (f"min({i}, width - 1)" if width < lanes else str(i)) + " * pitch" * transposed %>\
    return (vec_t)(${", ".join(load(dtype, 1, f"from + {at(i)}") for i in range(lanes))});
% else:
    return ${load(dtype, lanes, "from", width % min(lanes, 4) == 0)};
% endif
}\
</%def>

## Defines `put_columns`. `dtype` is that of the array, and `kind` its name in C.
<%def name="column_writer(dtype, kind, lanes, width)" buffered="True">\
// Stores the columns from `column` on. The first lane of `sum` is that of the column `start`.
void put_columns(vec_t sum, __global ${kind} *row, int column, int start, int width)
{
    if (column + ${lanes} <= width) {
        ${store(dtype, lanes, "sum", "row + column", width % lanes == 0)};
% if lanes > 1 and (width % lanes or device.kind == "cpu"):
    } else {
        real lanes[${lanes}];
        ${cl.store(lanes, "sum", "lanes")};
        #pragma unroll 1
        for (; column < width; column++)
            ${store(dtype, 1, "lanes[column - start]", "row + column")};
% endif
    }
}\
</%def>

## Combines the terms pairwise. `op` is "sum", "min" or "max". The last two call `minimum4` or the like.
<%def name="combined(terms, op='sum', lanes=1)" buffered="True">\
% if len(terms) == 1:
${terms[0]}\
% else:
<% one, other = (combined(half, op, lanes) for half in (terms[: len(terms) // 2], terms[len(terms) // 2 :])) %>\
${f"({one} + {other})" if op == "sum" else f"{cl.vector(op + 'imum', lanes)}({one}, {other})"}\
% endif
</%def>

<%def name="update(name, terms, op='sum', lanes=1)" buffered="True">\
${f"{name} += {' + '.join(terms)}" if op == "sum" else f"{name} = {combined([name, *terms], op, lanes)}"}\
</%def>

<%def name="lane_sum(name, lanes, op='sum')" buffered="True">\
${combined([cl.lane(name, i, lanes) for i in range(lanes)], op)}\
</%def>

## Adds each of `sums` over `count` work-items, whose `id`s are `stride` apart. `rank` 0 gets the
## totals. The order of the additions is fixed.
<%def name="group_sums(sums, count, stride, op='sum', lanes=1)" buffered="True">\
% if count > 1:
  % for i, name in enumerate(sums):
    shared[${i}][id] = ${name};
  % endfor
% endif
% while count > 1:
<%
    ways = min(count, 4)
    count //= ways
%>\
    barrier(CLK_LOCAL_MEM_FENCE);
    if (rank < ${count}) {
  % for i, name in enumerate(sums):
        ${f"shared[{i}][id] = " * (count > 1)}${update(name, [f"shared[{i}][id + {way * count * stride}]" for way in range(1, ways)], op, lanes)};
  % endfor
    }
% endwhile
</%def>

## The second stage of a split sum. Its geometry is in tuner/space/built_in_geometry.py.
<%def name="second_stage(dtype, op='sum', start='0')" buffered="True">\
<%
    lanes, items = (16, 16) if device.kind == "cpu" else (1, min(256, device.max_group_size))
    kind = cl.vector("float" if dtype.name == "float16" else cl.scalar(dtype), lanes)
%>\
// Adds the parts in a fixed order. A group takes `across` outputs, and its other work-items help.
__kernel __attribute__((reqd_work_group_size(${items}, 1, 1)))
void add_parts(__global const real *restrict parts, __global stored *restrict out,
               long count, int part_count, int across)
{
    __local ${kind} shared[${items}];
    const int id = get_local_id(0), rank = id / across, ranks = min(${items} / across, part_count);
    const long first = ((long)get_group_id(0) * across + id % across) * ${lanes};
    ${kind} sum = ${start};
    if (first < count && rank < ranks) {
        #pragma unroll 4
        for (int part = rank; part < part_count; part += ranks)
            ${update("sum", [cl.load(lanes, "parts + part * count + first")], op, lanes)};
    }
    shared[id] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (first < count && rank == 0) {
        for (int other = 1; other < ranks; other++)
            ${update("sum", ["shared[id + other * across]"], op, lanes)};
% if lanes > 1:
        real lanes[${lanes}];
        ${cl.store(lanes, "sum", "lanes")};
        for (int i = 0; i < min(${lanes}L, count - first); i++)
            ${store(dtype, 1, "lanes[i]", "out + first + i")};
% else:
        ${store(dtype, 1, "sum", "out + first")};
% endif
    }
}\
</%def>
