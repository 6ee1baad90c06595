/* Jacobi's method on a grid of SIZE x SIZE, with a global offset for the border. The output is float32. */

#include "host.h"

static const char *source = SOURCE(
    __kernel void relax(__global const float *u, __global const float *f, __global float *next, int n)
    {
        int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
        if (x < n - 1 && y < n - 1)
            next[i] = 0.25f * (u[i - 1] + u[i + 1] + u[i - n] + u[i + n] + f[i]);
    }

    __kernel void change(__global const float *u, __global const float *v, __global float *parts,
                         __local float *tile, int count)
    {
        int i = get_global_id(0), own = get_local_id(0);
        tile[own] = i < count ? (u[i] - v[i]) * (u[i] - v[i]) : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
            if (own < step)
                tile[own] += tile[own + step];
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (own == 0)
            parts[get_group_id(0)] = tile[0];
    }

    __kernel void blend(__global const float *u, __global const float *v, __global float *out, float weight, int count)
    {
        int i = get_global_id(0);
        if (i < count)
            out[i] = weight * u[i] + (1 - weight) * v[i];
    }
);

int main(int argc, char **argv)
{
    start(argc, argv, source);
    int n = size + 2, count = n * n, groups = (count + 255) / 256;
    const size_t bytes = count * sizeof(float);
    float *first = random_floats(count, 0, 1), weight = 0.2f;
    cl_kernel relax = kernel_named("relax"), change = kernel_named("change"), blend = kernel_named("blend");
    cl_mem u = buffer_of(bytes, first), v = buffer_of(bytes, first), w = buffer_of(bytes, first);
    cl_mem f = buffer_of(bytes, random_floats(count, 0, 0.01f)), parts = buffer_of(groups * sizeof(float), NULL);
    for (int cycle = 0; cycle < 40; cycle++) {
        for (int step = 0; step < 10; step++) {
            LAUNCH(relax, 2, SIZES(1, 1), SIZES(size, size), SIZES(16, 16), ARG(u), ARG(f), ARG(v), ARG(n));
            cl_mem old = u;
            u = v, v = old;
        }
        LAUNCH(change, 1, NULL, SIZES(count), SIZES(256), ARG(u), ARG(v), ARG(parts), LOCAL(256 * sizeof(float)), ARG(count));
        save(parts, groups * sizeof(float));
        cl_mem damped = aliased ? u : w;
        LAUNCH(blend, 1, NULL, SIZES(count), SIZES(256), ARG(v), ARG(u), ARG(damped), ARG(weight), ARG(count));
        if (!aliased)
            w = u, u = damped;
    }
    save(u, bytes);
    printf("400 steps on %d x %d\n", size, size);
    return fclose(output);
}
