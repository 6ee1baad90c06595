__kernel void shift(__global float *y, __global const float *x, __global const int *by, float a, int n)
{
    const int i = get_global_id(0);
    if (i < n - FAULT)
        y[i] = a * x[by[i]];
}

__kernel void plain(__global float *y, __global const float *x, __global const int *by, float a, int n)
{
    for (int i = 0; i < n; i++)
        y[i] = a * x[by[i]];
}
