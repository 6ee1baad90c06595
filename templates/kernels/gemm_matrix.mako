<%namespace name="cl" file="shared.mako"/>\
<%namespace name="gemm" file="gemm_shared.mako"/>\
<%
    panel = {"a": 16 * tile_m * group_y, "b": tile_n * group_x}
    edge, origin = {"a": "m", "b": "n"}, {"a": "top", "b": "left"}
    # A tile has the same layout as its matrix: `lines` of `columns` adjacent elements, which run
    # along k or across it.
    along_k = {"a": not a_transposed, "b": bool(b_transposed)}
    lines = {side: panel[side] if along_k[side] else depth for side in "ab"}
    columns = {side: depth if along_k[side] else panel[side] for side in "ab"}
    line_bytes = {side: min(128, columns[side] * dtype.itemsize) for side in "ab"}
    # In C: the elements from one line of a matrix to the next, and those of one matrix of a stack.
    pitch = {side: f"PADDED({'k' if along_k[side] else edge[side]})" for side in "ab"}
    matrix_size = {side: f"(size_t){edge[side] if along_k[side] else 'k'} * {pitch[side]}" for side in "ab"}

    bits_type = "ushort" if dtype.itemsize == 2 else "ulong"
    # The sums that a work-item stores at once.
    stored_lanes = 4 if dtype.itemsize == 2 else 2
    if n % stored_lanes:
        stored_lanes = 1
%>\
// On the matrix units: a warp multiplies fragments of 16 x 8 sums, from tiles in local memory.
//   tile = ${tile_m} x ${tile_n}: a warp has ${16 * tile_m} rows and ${32 * tile_n} columns
//   group = ${group_x} x ${group_y}: work-items in a group, which are ${group_x // 32} x ${group_y} warps
//   depth = ${depth}: steps along k that a local tile holds
//   stages = ${stages}: pairs of tiles, so that later ones are copied while one is multiplied
#define INLINE __attribute__((always_inline))
#define PANEL_N ${panel["b"]}
#define DEPTH ${depth}
#define STAGES ${stages}
#define WARPS_M ${group_y}
#define FRAGMENTS_M ${tile_m}
#define FRAGMENTS_N ${4 * tile_n}
#define A_BYTES ${panel["a"] * depth * dtype.itemsize}
#define STAGE_BYTES ${(panel["a"] + panel["b"]) * depth * dtype.itemsize}
// Tiles are copied in pieces of 16 bytes, so a row of a matrix must be a whole number of those.
#define PIECE ${16 // dtype.itemsize}
#define PADDED(length) (((long)(length) + PIECE - 1) / PIECE * PIECE)
typedef real sums_t[FRAGMENTS_M][FRAGMENTS_N][4];

// A first pass for a matrix whose rows are not whole pieces. It fills each row up with zeros.
__kernel void pad_rows(__global const stored *restrict from, __global stored *restrict to, long rows, int length)
{
    const long first = get_global_id(0) * PIECE, row = first / PADDED(length);
    const int column = first - row * PADDED(length);
    if (row >= rows)
        return;
    __global const ${bits_type} *source = (__global const ${bits_type} *)from + row * length + column;
    *(__global uint4 *)(to + first) = as_uint4((${cl.vector(bits_type, 16 // dtype.itemsize)})(
        ${",\n        ".join(f"({bits_type})(column + {i} < length ? source[{i}] : 0)" for i in range(16 // dtype.itemsize))}));
}

// The byte of an element in a tile. Long lines are cut into strips of up to 128 bytes. Within a
// strip, the byte is XORed with a mask that depends on the line. So the same column of several
// lines lies in different banks.
## A warp reads 16 bytes of each line for float16, and 32 for float64, and the mask moves those
## together. For float16, it must be just the swizzle that `wgmma` applies.
INLINE uint swizzled(uint line, uint column, uint lines, uint line_bytes)
{
    const uint byte = column * sizeof(${bits_type}), mask = line * line_bytes / 128 * ${16 if dtype.itemsize == 2 else 32};
    return (byte / line_bytes * lines + line) * line_bytes + (byte ^ mask) % line_bytes;
}
// `at` is a row of a, or a column of b, and `step` counts along k.
% for side in "ab":
#define IN_${side.upper()}(at, step) swizzled(${"at, step" if along_k[side] else "step, at"}, ${lines[side]}, ${line_bytes[side]})
% endfor

<%include file="gemm_matrix_nvidia.mako" args="along_k=along_k, line_bytes=line_bytes"/>\
% for side in "ab":
<%
    pieces = columns[side] * dtype.itemsize // 16
    at, step = ("line", "column") if along_k[side] else ("column", "line")
%>\

// Starts to copy a tile of ${side}. The matrix has `edge_left` more ${"rows" if side == "a" else "columns"}, and `steps_left` more
// steps along k. Past those, the tile gets zeros.
INLINE void fetch_${side}(__local uchar *tile, __global const stored *from, long pitch, int edge_left, int steps_left, uint id)
{
    const int column = id % ${pieces} * PIECE;
    #pragma unroll
    for (int i = 0; i < ${lines[side]}; i += ${group_x * group_y // pieces}) {
        const int line = i + id / ${pieces};
        start_copy(tile + IN_${side.upper()}(${at}, ${step}), from + line * pitch + column, ${at} < edge_left && ${step} < steps_left);
    }
}
% endfor

${gemm.signature()}
{
    // The swizzle repeats every 1024 bytes, and `wgmma` takes it from the address.
    __local uchar tiles[STAGES * STAGE_BYTES] __attribute__((aligned(1024)));
## Bands of 8 made float16 products a tenth faster on an H200.
${gemm.place(panel["a"], panel["b"], matrix_size["a"], matrix_size["b"], band=8)}\
    const uint id = get_local_id(1) * ${group_x} + get_local_id(0), warp = id / 32, lane = id % 32;
    // The warp's first row and column in the tiles. Its fragments are 16 * WARPS_M rows apart.
    const uint row = warp % WARPS_M * 16, column = warp / WARPS_M * FRAGMENTS_N * 8;
% for side in "ab":
    const long ${side}_pitch = ${pitch[side]};
    ${side} += ${f"{origin[side]} * {side}_pitch + first" if along_k[side] else f"first * {side}_pitch + {origin[side]}"};
% endfor
    sums_t sums = {0};
    int unfetched = length;
<%def name="fetch(stage)" buffered="True">\
if (unfetched > 0) {
    fetch_a(tiles + ${stage} * STAGE_BYTES, a, a_pitch, m - top, unfetched, id);
    fetch_b(tiles + ${stage} * STAGE_BYTES + A_BYTES, b, b_pitch, n - left, unfetched, id);
    a += DEPTH${" * a_pitch" if a_transposed else ""};
    b += DEPTH${"" if b_transposed else " * b_pitch"};
    unfetched -= DEPTH;
}
end_copies();
</%def>\

    #pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; stage++) {
${cl.indent(fetch("stage"), 2)}\
    }
    uint used = 0, spare = STAGES - 1;
    #pragma unroll 1
    for (int rest = length; rest > 0; rest -= DEPTH) {
        // After the barrier, this stage is complete, and no warp still reads the spare one.
        wait_for_copies();
        barrier(CLK_LOCAL_MEM_FENCE);
        start_product(sums, tiles + used * STAGE_BYTES, tiles + used * STAGE_BYTES + A_BYTES, row, column, lane);
${cl.indent(fetch("spare"), 2)}\
        wait_for_product(sums);
        spare = used;
        used = used + 1 < STAGES ? used + 1 : 0;
    }

    // The tiles' memory now gathers the sums into whole rows. Each pass takes 8 rows of each warp.
    // The longer pitch is against bank conflicts.
    __local real (*gathered)[PANEL_N + 8] = (__local real (*)[PANEL_N + 8])tiles;
    barrier(CLK_LOCAL_MEM_FENCE);
    #pragma unroll
    for (int pass = 0; pass < 2 * FRAGMENTS_M; pass++) {
        const int i = pass / 2, lower = pass % 2, pass_top = top + i * 16 * WARPS_M + lower * 8;
        #pragma unroll
        for (int j = 0; j < FRAGMENTS_N; j++)
            put_half_fragment(&gathered[warp % WARPS_M * 8][column + j * 8], PANEL_N + 8, sums[i][j], lower, lane);
## A `line` of `gathered` is one of the 8 rows of the warp `line / 8`.
${cl.indent(gemm.put_gathered(8 * group_y, panel["b"], "pass_top + line / 8 * 16 + line % 8", stored_lanes), 2)}\
    }
}
