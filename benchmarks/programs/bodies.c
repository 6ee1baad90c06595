/* SIZE bodies under gravity. The output is float32. */

#include "host.h"

static const char *source = SOURCE(
    __kernel void pull(__global const float4 *bodies, __global const float4 *sources, __global float4 *forces, int n)
    {
        int i = get_global_id(0);
        if (i >= n)
            return;
        float4 own = bodies[i];
        float fx = 0, fy = 0, fz = 0;
        for (int j = 0; j < n; j++) {
            float4 other = sources[j];
            float dx = other.x - own.x, dy = other.y - own.y, dz = other.z - own.z;
            float inverse = rsqrt(dx * dx + dy * dy + dz * dz + 0.01f);
            float strength = other.w * inverse * inverse * inverse;
            fx += strength * dx;
            fy += strength * dy;
            fz += strength * dz;
        }
        forces[i] = (float4)(fx, fy, fz, 0);
    }

    __kernel void advance(__global const float4 *values, __global const float4 *rates, __global float4 *next,
                          float step, int n)
    {
        int i = get_global_id(0);
        if (i < n)
            next[i] = values[i] + step * rates[i];
    }

    __kernel void potential(__global const float4 *bodies, __global float *energies, int n)
    {
        int i = get_global_id(0);
        if (i >= n)
            return;
        float sum = 0;
        for (int j = 0; j < n; j++) {
            float dx = bodies[j].x - bodies[i].x, dy = bodies[j].y - bodies[i].y, dz = bodies[j].z - bodies[i].z;
            sum += bodies[j].w / sqrt(dx * dx + dy * dy + dz * dz + 0.01f);
        }
        energies[i] = -bodies[i].w * sum;
    }
);

int main(int argc, char **argv)
{
    start(argc, argv, source);
    int n = size;
    const size_t bytes = n * sizeof(cl_float4);
    float *places = random_floats(4 * n, 0.5f, 1.5f), step = 0.001f / n;
    cl_kernel pull = kernel_named("pull"), advance = kernel_named("advance"), potential = kernel_named("potential");
    cl_mem bodies = buffer_of(bytes, places), speeds = buffer_of(bytes, calloc(1, bytes));
    cl_mem forces = buffer_of(bytes, NULL), spare = buffer_of(bytes, NULL), energies = buffer_of(n * sizeof(float), NULL);
    for (int number = 0; number < 20; number++) {
        LAUNCH(pull, 1, NULL, SIZES(n), SIZES(64), ARG(bodies), ARG(bodies), ARG(forces), ARG(n));
        LAUNCH(advance, 1, NULL, SIZES(n), SIZES(64), ARG(speeds), ARG(forces), ARG(speeds), ARG(step), ARG(n));
        cl_mem moved = aliased ? bodies : spare;
        LAUNCH(advance, 1, NULL, SIZES(n), SIZES(64), ARG(bodies), ARG(speeds), ARG(moved), ARG((float){0.01f}), ARG(n));
        if (!aliased)
            spare = bodies, bodies = moved;
        if (number % 5 == 4) {
            LAUNCH(potential, 1, NULL, SIZES(n), SIZES(64), ARG(bodies), ARG(energies), ARG(n));
            save(energies, n * sizeof(float));
        }
    }
    save(bodies, bytes);
    printf("20 steps of %d bodies\n", n);
    return fclose(output);
}
