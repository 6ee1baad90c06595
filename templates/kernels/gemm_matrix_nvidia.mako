## NVIDIA's matrix instructions, as inline PTX. Another vendor's would define the same names:
##   start_copy, end_copies  copy a piece to local memory, and close one stage's set of such copies
##   wait_for_copies         waits for this work-item's oldest set
##   start_product           starts to add the product of two tiles to a warp's sums
##   wait_for_product        waits until that has ended
##   put_half_fragment       stores the upper or the lower 8 rows of a fragment of sums
## gemm_matrix.mako assumes warps of 32 work-items, each with 4 sums of a 16 x 8 fragment.
<%page args="along_k, line_bytes"/>\
<%
    is_half = dtype.itemsize == 2
    steps_per_instruction = 16 if is_half else 8
    # In a descriptor. The hardware ignores it for lines along k, which are a single strip.
    strip_bytes = {side: 16 if along_k[side] else depth * line_bytes[side] for side in "ab"}

    def placeholders(count):
        return "{" + ", ".join(f"%{i}" for i in range(count)) + "}"

    def sums_as_operands(i):
        return ",\n          ".join(", ".join(f'"+f"(sums[{i}][{j}][{e}])' for e in range(4)) for j in range(4 * tile_n))
%>\
#define ADDRESS(pointer) ((uint)(size_t)(pointer))

INLINE void start_copy(__local uchar *to, __global const stored *from, bool is_inside)
{
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
        :: "r"(ADDRESS(to)), "l"(from), "r"(is_inside ? 16 : 0) : "memory");
}

INLINE void end_copies(void)
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

INLINE void wait_for_copies(void)
{
    asm volatile("cp.async.wait_group ${stages - 2};" ::: "memory");
% if family == "wgmma":
    // `wgmma` sees the copies only after this.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
% endif
}

// A work-item has two adjacent sums in each half of a fragment, and four work-items share a row.
INLINE void put_half_fragment(__local real *to, uint pitch, const real sum[4], int lower, uint lane)
{
<% pair_type = "float2" if is_half else "double2" %>\
    *(__local ${pair_type} *)(to + lane / 4 * pitch + lane % 4 * 2) = (${pair_type})(sum[2 * lower], sum[2 * lower + 1]);
}

% if family == "wgmma":
// Tells `wgmma` where a part of a tile is. Each field counts in units of 16 bytes.
INLINE ulong descriptor(__local const uchar *start, uint strip_bytes, uint line_bytes)
{
    const ulong address = (ADDRESS(start) / 16) & 0x3FFF;
    const ulong between_strips = strip_bytes / 16, between_eight_lines = 8 * line_bytes / 16;
    const ulong swizzle = line_bytes == 128 ? 1 : line_bytes == 64 ? 2 : 3;
    return address | (between_strips << 16) | (between_eight_lines << 32) | (swizzle << 62);
}

// Four warps multiply 64 rows together. The instruction reads local memory by itself.
INLINE void start_product(sums_t sums, __local const uchar *a, __local const uchar *b, uint row, uint column, uint lane)
{
    // The driver compiles for sm_90, which lacks `wgmma`. A second directive changes the target.
    asm volatile(".target sm_90a");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    #pragma unroll
    for (int step = 0; step < DEPTH; step += ${steps_per_instruction}) {
        const ulong of_b = descriptor(b + IN_B(column, step), ${strip_bytes["b"]}, ${line_bytes["b"]});
  % for i in range(tile_m):
        const ulong of_a${i} = descriptor(a + IN_A(row / 64 * 64 + ${i * 16 * group_y}, step), ${strip_bytes["a"]}, ${line_bytes["a"]});
        // The last five operands: add to the sums, scale a and b by 1, and whether each runs across k.
        asm volatile("wgmma.mma_async.sync.aligned.m64n${32 * tile_n}k16.f32.f16.f16 "
            "${placeholders(16 * tile_n)}, "
            "%${16 * tile_n}, %${16 * tile_n + 1}, 1, 1, 1, ${int(not along_k['a'])}, ${int(not along_k['b'])};"
        : ${sums_as_operands(i)}
        : "l"(of_a${i}), "l"(of_b) : "memory");
  % endfor
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void wait_for_product(sums_t sums)
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler must not read the sums before that wait.
  % for i in range(tile_m):
    asm volatile(""
        : ${sums_as_operands(i)});
  % endfor
}
% else:
typedef ${"uint" if is_half else "double"} operand_t;

// Loads 16 rows of a, or 16 columns of b, by ${steps_per_instruction} steps. That block has four quarters, and a
// work-item gets one operand from each.
  % for side in "ab":
<%
    # The instruction takes a's quarters down and then along k, and b's along k and then across.
    at, step = ("quarter % 2", "quarter / 2") if side == "a" else ("quarter / 2", "quarter % 2")
%>\
INLINE void load_${side}(operand_t to[4], __local const uchar *tile, uint at, uint step, uint lane)
{
    % if is_half:
    const uint quarter = lane / 8;
    ${"at" if along_k[side] else "step"} += lane % 8;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4${'' if along_k[side] else '.trans'}.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
        : "r"(ADDRESS(tile + IN_${side.upper()}(at + ${at} * 8, step + ${step} * 8))) : "memory");
    % else:
    #pragma unroll
    for (int quarter = 0; quarter < 4; quarter++)
        to[quarter] = *(__local const double *)(tile + IN_${side.upper()}(at + ${at} * 8 + lane / 4, step + ${step} * 4 + lane % 4));
    % endif
}

  % endfor
<% sum_letter, operand_letter = ("f", "r") if is_half else ("d", "d") %>\
INLINE void multiply(real sum[4], const operand_t a[4], const operand_t b[2])
{
    asm volatile("mma.sync.aligned.${'m16n8k16.row.col.f32.f16.f16.f32' if is_half else 'm16n8k8.row.col.f64.f64.f64.f64'} "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : ${", ".join(f'"+{sum_letter}"(sum[{e}])' for e in range(4))}
        : ${", ".join(f'"{operand_letter}"({name})' for name in ("a[0]", "a[1]", "a[2]", "a[3]", "b[0]", "b[1]"))});
}

INLINE void start_product(sums_t sums, __local const uchar *a, __local const uchar *b, uint row, uint column, uint lane)
{
    #pragma unroll
    for (int step = 0; step < DEPTH; step += ${steps_per_instruction}) {
        operand_t of_a[FRAGMENTS_M][4], of_b[2 * FRAGMENTS_N];
        #pragma unroll
        for (int i = 0; i < FRAGMENTS_M; i++)
            load_a(of_a[i], a, row + i * 16 * WARPS_M, step, lane);
        #pragma unroll
        for (int j = 0; j < FRAGMENTS_N; j += 2)
            load_b(of_b + 2 * j, b, column + j * 8, step, lane);
        #pragma unroll
        for (int j = 0; j < FRAGMENTS_N; j++)
            #pragma unroll
            for (int i = 0; i < FRAGMENTS_M; i++)
                multiply(sums[i][j], of_a[i], of_b + 2 * j);
    }
}

// `mma` is synchronous.
INLINE void wait_for_product(sums_t sums) {}
% endif
