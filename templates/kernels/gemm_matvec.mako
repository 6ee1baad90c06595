<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
<%
    tile = [(i, j) for i in range(tile_m) for j in range(tile_n)]
    # The distance between an operand's steps along k, unless they are adjacent.
    pitch = {"a": "m" * (a_transposed and m > 1), "b": "n" * (not b_transposed and n > 1)}
    # A GPU hides the latency of memory only if all loads are issued before the first is used.
    ahead = 1 if device.kind == "cpu" else depth

    def along_k(name, lanes, step="step"):
        if not pitch[name[0]]:
            return sums.load(dtype, lanes, f"{name} + {step}", k % min(vec, 4) == 0)
        each = (f"{name} + (long)({cl.plus(step, i)}) * {pitch[name[0]]}" for i in range(lanes))
        return "(vec_t)" * (lanes > 1) + f"({', '.join(sums.load(dtype, 1, at) for at in each)})"
%>\
// A matrix times a vector, or a few columns: dot products. A group's x shares k, and its y takes rows.
//   vec = ${vec}: elements in a vector, along k
//   tile = ${tile_m} x ${tile_n}: rows and columns of a work-item
//   group = ${group_x} x ${group_y}: work-items in a group
//   depth = ${depth}: vectors along k that are written out
${gemm.signature()}
{
% if group_x > 1:
    __local real shared[${len(tile)}][${group_x * group_y}];
% endif
${gemm.place(tile_m * group_y, tile_n)}\
    const int rank = get_local_id(0), id = get_local_id(1) * ${group_x} + rank;
    const int row = top + get_local_id(1) * ${tile_m}, end = first + length;
${gemm.rows_of_a()}\
% for j in range(tile_n):
    __global const stored *b${j} = b + (size_t)min(${cl.plus("left", j)}, n - 1)${" * k" * b_transposed};
% endfor
${gemm.zeroed_sums()}\

    #pragma unroll ${depth // ahead}
    for (int step = first + rank * ${vec}; step <= end - ${vec}; step += ${ahead * group_x * vec}) {
% for d in range(ahead):
<% step = cl.plus("step", d * group_x * vec) %>\
  % for name in [f"a{i}" for i in range(tile_m)] + [f"b{j}" for j in range(tile_n)]:
        const vec_t ${name}_${d} = ${f"{step} > end - {vec} ? 0 : " * (d > 0)}${along_k(name, vec, step)};
  % endfor
% endfor
% for d in range(ahead):
  % for i in range(tile_m):
        ${" ".join(f"sum{i}_{j} += a{i}_{d} * b{j}_{d};" for j in range(tile_n))}
  % endfor
% endfor
    }
% for i, j in tile:
    real dot${i}_${j} = ${sums.lane_sum(f"sum{i}_{j}", vec)};
% endfor
% if vec > 1:
    #pragma unroll 1
    for (int step = end - length % ${vec} + rank; step < end; step += ${group_x}) {
  % for i, j in tile:
        dot${i}_${j} += ${along_k(f"a{i}", 1)} * ${along_k(f"b{j}", 1)};
  % endfor
    }
% endif

${sums.group_sums([f"dot{i}_{j}" for i, j in tile], group_x, 1)}\
% for i, j in tile:
<% to = f"out + (size_t)({cl.plus('row', i)}) * n + {cl.plus('left', j)}" %>\
    if (rank == 0 && ${cl.plus("row", i)} < m && ${cl.plus("left", j)} < n)
        ${cl.store(1, f"dot{i}_{j}", to) if split_k else sums.store(dtype, 1, f"dot{i}_{j}", to)};
% endfor
}
