/* k-means on SIZE points of 16 features. The output is int32: each point's cluster. */

#include "host.h"

static const char *source = SOURCE(
    __kernel void scale(__global const float *raw, __global float *points, float factor, int count)
    {
        int i = get_global_id(0);
        if (i < count)
            points[i] = factor * raw[i];
    }

    __kernel void assign(__global const float *points, __global const float *centres, __global int *labels,
                         int n, int clusters, int features)
    {
        int i = get_global_id(0);
        if (i >= n)
            return;
        int best = 0;
        float least = INFINITY;
        for (int c = 0; c < clusters; c++) {
            float distance = 0;
            for (int f = 0; f < features; f++) {
                float apart = points[f * n + i] - centres[c * features + f];
                distance += apart * apart;
            }
            if (distance < least) {
                least = distance;
                best = c;
            }
        }
        labels[i] = best;
    }

    __kernel void add_up(__global const float *points, __global const int *labels, __global float *sums,
                         __global int *counts, int n, int clusters, int features, int span)
    {
        int c = get_global_id(0), f = get_global_id(1), part = get_global_id(2), count = 0;
        float sum = 0;
        for (int i = part * span; i < min(n, (part + 1) * span); i++) {
            if (labels[i] == c) {
                sum += points[f * n + i];
                count++;
            }
        }
        sums[(part * features + f) * clusters + c] = sum;
        if (f == 0)
            counts[part * clusters + c] = count;
    }

    __kernel void average(__global const float *sums, __global const int *counts, __global float *centres,
                          int parts, int clusters, int features)
    {
        int c = get_global_id(0), f = get_global_id(1), count = 0;
        float sum = 0;
        for (int part = 0; part < parts; part++) {
            sum += sums[(part * features + f) * clusters + c];
            count += counts[part * clusters + c];
        }
        if (count)
            centres[c * features + f] = sum / count;
    }
);

int main(int argc, char **argv)
{
    start(argc, argv, source);
    int n = size, clusters = 32, features = 16, count = n * features, span = 1024, parts = (n + span - 1) / span;
    float factor = 0.5f;
    cl_kernel scale = kernel_named("scale"), assign = kernel_named("assign");
    cl_kernel add_up = kernel_named("add_up"), average = kernel_named("average");
    cl_mem raw = buffer_of(count * sizeof(float), random_floats(count, 0, 2));
    cl_mem points = aliased ? raw : buffer_of(count * sizeof(float), NULL);
    cl_mem centres = buffer_of(clusters * features * sizeof(float), random_floats(clusters * features, 0, 1));
    cl_mem labels = buffer_of(n * sizeof(int), NULL), counts = buffer_of(parts * clusters * sizeof(int), NULL);
    cl_mem sums = buffer_of(parts * clusters * features * sizeof(float), NULL);
    LAUNCH(scale, 1, NULL, SIZES(count), SIZES(256), ARG(raw), ARG(points), ARG(factor), ARG(count));
    for (int round = 0; round < 20; round++) {
        LAUNCH(assign, 1, NULL, SIZES(n), SIZES(256), ARG(points), ARG(centres), ARG(labels), ARG(n), ARG(clusters),
               ARG(features));
        LAUNCH(add_up, 3, NULL, SIZES(clusters, features, parts), NULL, ARG(points), ARG(labels), ARG(sums), ARG(counts),
               ARG(n), ARG(clusters), ARG(features), ARG(span));
        LAUNCH(average, 2, NULL, SIZES(clusters, features), NULL, ARG(sums), ARG(counts), ARG(centres), ARG(parts),
               ARG(clusters), ARG(features));
    }
    save(labels, n * sizeof(int));
    printf("20 rounds on %d points\n", n);
    return fclose(output);
}
