<%namespace name="cl" file="shared.mako"/>\
<% step = vec * group if strided else vec %>\
// Adds two arrays.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   items = ${items}: vectors for each work-item
//   strided = ${strided}: a work-item's vectors lie a group apart, so that neighbours coalesce
//   streaming = ${streaming}: stores bypass the caches, where the compiler can ask for that
${cl.types(dtype, vec)}

${cl.reader("get", dtype, vec)}

${cl.writer("put", dtype, vec, streaming=streaming)}

__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void add(__global const real *restrict a, __global const real *restrict b,
         __global real *restrict out, long count)
{
    const long first = get_group_id(0) * ${group * items * vec}L + get_local_id(0) * ${vec if strided else vec * items};
    if (first + ${(items - 1) * step + vec} <= count) {
% for i in range(items):
        const vec_t sum${i} = get(a + ${cl.plus("first", i * step)}) + get(b + ${cl.plus("first", i * step)});
% endfor
% for i in range(items):
        put(sum${i}, out + ${cl.plus("first", i * step)});
% endfor
        return;
    }

    #pragma unroll 1
    for (int item = 0; item < ${items}; item++) {
        const long start = first + item * ${step}, end = min(start + ${vec}, count);
        #pragma unroll 1
        for (long i = start; i < end; i++)
            out[i] = a[i] + b[i];
    }
}
