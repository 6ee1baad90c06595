<%namespace name="cl" file="shared.mako"/>\
// Local memory and atomics. Masks are arguments, so that a compiler cannot merge the work.
#define GROUP ${group}

// A round reads ${reads} vectors, and neighbouring work-items read neighbouring ones.
__kernel void read_local(__global uint *sums, uint mask, uint rounds)
{
    __local ${cl.vector("uint", lanes)} tile[GROUP + 2 * ${reads}];
    for (int i = get_local_id(0); i < GROUP + 2 * ${reads}; i += GROUP)
        tile[i] = i + mask;
    barrier(CLK_LOCAL_MEM_FENCE);
    ${cl.vector("uint", lanes)} even = 0, odd = 0;
    #pragma unroll 1
    for (uint round = 0; round < rounds; round++) {
        __local const ${cl.vector("uint", lanes)} *from = tile + get_local_id(0) + (round & mask) * ${reads};
% for i in range(0, reads, 2):
        even += from[${i}];
        odd += from[${i + 1}];
% endfor
    }
    even += odd;
    sums[get_global_id(0)] = ${" + ".join(cl.lane("even", i, lanes) for i in range(lanes))};
}

// Counters lie `pitch` words apart, since the cores of a CPU would fight over a shared cache line.
__kernel void global_atomics(__global uint *counters, uint pitch, uint mask, uint rounds)
{
    for (uint round = 0; round < rounds; round++)
        atomic_add(counters + (get_global_id(0) & mask) * pitch, 1 + (round & 1));
}

__kernel void local_atomics(__global uint *counters, uint pitch, uint mask, uint rounds)
{
    __local uint own[GROUP];
    own[get_local_id(0)] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (uint round = 0; round < rounds; round++)
        atomic_add(own + (get_local_id(0) & mask), 1 + (round & 1));
    barrier(CLK_LOCAL_MEM_FENCE);
    counters[get_global_id(0) * pitch] = own[get_local_id(0)];
}
