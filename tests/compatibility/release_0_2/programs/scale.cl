__kernel void scale(__global float *y, __global const float *x, float gain, int n)
{
    const int first = get_global_id(0) * ITEMS;
    for (int i = first; i < first + ITEMS && i < n; i++)
        y[i] = gain * x[i];
}

__kernel void plain_scale(__global float *y, __global const float *x, float gain, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] = gain * x[i];
}
