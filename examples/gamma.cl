// Tune it with no Python:
//   cltune init gamma.cl
//   cltune search --space gamma.toml
__kernel void gamma(__global float *y, __global const float *x, float gain, float exponent, int n)
{
    const int first = get_global_id(0) * ITEMS;
    #pragma unroll
    for (int i = first; i < first + ITEMS; i++)
        if (i < n)
#if BY_LOGARITHM
            y[i] = gain * exp2(exponent * log2(fabs(x[i])));
#else
            y[i] = gain * pow(fabs(x[i]), exponent);
#endif
}
