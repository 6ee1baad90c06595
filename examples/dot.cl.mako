// A dot product in two launches: a sum for each work-group, then the sum of those.
//   group = ${group}: work-items in a group
//   groups = ${groups}: groups in the first launch
//   sums = ${sums}: independent sums in a work-item
//   contiguous = ${contiguous}: a work-item takes one stretch, and not every n-th element

float group_sum(float own, __local float *shared)
{
    const int id = get_local_id(0);
    shared[id] = own;
    for (int reach = ${group // 2}; reach > 0; reach /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (id < reach)
            shared[id] += shared[id + reach];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared[0];
}

__kernel void multiply(__global const float *a, __global const float *b, __global float *parts,
                       __local float *shared, int n)
{
% if contiguous:
    const int stretch = (n + ${group * groups - 1}) / ${group * groups}, step = 1;
    const int first = get_global_id(0) * stretch, end = min(first + stretch, n);
% else:
    const int first = get_global_id(0), end = n, step = ${group * groups};
% endif
    float ${", ".join(f"sum{k} = 0" for k in range(sums))};
    int i = first;
    for (; i + ${sums - 1} * step < end; i += ${sums} * step) {
% for k in range(sums):
        sum${k} += a[i + ${k} * step] * b[i + ${k} * step];
% endfor
    }
    for (; i < end; i += step)
        sum0 += a[i] * b[i];
    const float total = group_sum(${" + ".join(f"sum{k}" for k in range(sums))}, shared);
    if (get_local_id(0) == 0)
        parts[get_group_id(0)] = total;
}

__kernel void finish(__global const float *parts, __global float *result, __local float *shared)
{
    float sum = 0;
    for (int i = get_local_id(0); i < ${groups}; i += ${group})
        sum += parts[i];
    const float total = group_sum(sum, shared);
    if (get_local_id(0) == 0)
        *result = total;
}
