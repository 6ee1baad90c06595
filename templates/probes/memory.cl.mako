<%namespace name="cl" file="shared.mako"/>\
// Kernels that move words. A buffer holds the pattern (index & 0xffff) + seed, whose sum is known.
typedef ${cl.vector("uint", lanes)} words_t;
#define VECTORS ${words_per_item // lanes}  // for each work-item, a group apart
#define FIRST (get_group_id(0) * get_local_size(0) * VECTORS + get_local_id(0))

__kernel void read_all(__global const words_t *restrict data, __global uint *restrict sums)
{
    words_t sum = 0;
    #pragma unroll
    for (int i = 0; i < VECTORS; i++)
        sum += data[FIRST + i * get_local_size(0)];
    sums[get_global_id(0)] = ${" + ".join(cl.lane("sum", i, lanes) for i in range(lanes))};
}

__kernel void write_all(__global words_t *data, uint seed)
{
    #pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        const size_t at = FIRST + i * get_local_size(0);
        data[at] = ((uint)at * ${lanes} & 0xffff) + seed + (words_t)(${", ".join(map(str, range(lanes)))});
    }
}
% for width in widths:

__kernel void copy_${width}(__global const ${cl.vector("uint", width)} *restrict from, __global ${cl.vector("uint", width)} *restrict to, uint seed)
{
    to[get_global_id(0)] = from[get_global_id(0)] + seed;
}
% endfor

// The first word of each line of ${line_words}: all lines once, in order or shuffled.
size_t word_of(int step, uint lines, int shuffled)
{
    uint line = get_global_id(0) + step * get_global_size(0);
    if (shuffled) {
        line = line * 0x9e3779b1u & (lines - 1);
        line = (line ^ line >> 9) * 0x85ebca6bu & (lines - 1);
    }
    return (size_t)line * ${line_words};
}

__kernel void read_lines(__global const uint *restrict data, __global uint *restrict sums, uint lines, int shuffled)
{
    uint sum = 0;
    #pragma unroll
    for (int step = 0; step < ${lines_per_item}; step++)
        sum += data[word_of(step, lines, shuffled)];
    sums[get_global_id(0)] = sum;
}

__kernel void write_lines(__global uint *data, uint seed, uint lines, int shuffled)
{
    #pragma unroll
    for (int step = 0; step < ${lines_per_item}; step++) {
        const size_t at = word_of(step, lines, shuffled);
        data[at] = ((uint)at & 0xffff) + seed;
    }
}

// The least that makes a driver bring both buffers to the device.
__kernel void touch(__global const uint *from, __global uint *to)
{
    *to = *from + 1;
}

// Lists with a node in every 64 bytes, linked by the host's pointers or by indices.
typedef struct node { __global const struct node *next; ulong value; ulong padding[6]; } node;
typedef struct { ulong next, value, padding[6]; } indexed_node;

__kernel void follow_pointers(__global const node *nodes, __global ulong *sum, uint start, uint hops)
{
    ulong total = 0;
    for (__global const node *at = nodes + start; hops--; at = at->next)
        total += at->value;
    *sum = total;
}

__kernel void follow_indices(__global const indexed_node *nodes, __global ulong *sum, uint start, uint hops)
{
    ulong total = 0;
    for (ulong at = start; hops--; at = nodes[at].next)
        total += nodes[at].value;
    *sum = total;
}
