/* Prints the host's microseconds for each launch of a short kernel with six arguments. */

#include "host.h"

#include <time.h>

static const char *source = SOURCE(
    __kernel void smooth(__global const float *x, __global const float *weights, __global float *y, int n, int taps,
                         float factor)
    {
        int i = get_global_id(0);
        float sum = 0;
        for (int k = 0; k < taps && i < n; k++)
            sum += weights[k] * x[i + k];
        y[i] = factor * sum;
    }
);

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

static int by_value(const void *one, const void *other)
{
    return *(const double *)one < *(const double *)other ? -1 : 1;
}

int main(int argc, char **argv)
{
    enum { BURSTS = 51, LAUNCHES = 20 };
    start(argc, argv, source);
    int n = size, taps = 64;
    float factor = 0.5f;
    double times[BURSTS];
    cl_kernel smooth = kernel_named("smooth");
    cl_mem x = buffer_of((n + taps) * sizeof(float), random_floats(n + taps, 0, 1));
    cl_mem weights = buffer_of(taps * sizeof(float), random_floats(taps, 0, 1)), y = buffer_of(n * sizeof(float), NULL);
    for (int burst = 0; burst < BURSTS; burst++) {
        /* The device waits meanwhile, so that its work does not disturb the host's. */
        cl_event gate = burst ? clCreateUserEvent(context, NULL) : NULL;
        CHECK(clEnqueueBarrierWithWaitList(queue, gate != NULL, gate ? &gate : NULL, NULL));
        const double started = now();
        for (int at = 0; at < LAUNCHES; at++)
            LAUNCH(smooth, 1, NULL, SIZES(n), SIZES(64), ARG(x), ARG(weights), ARG(y), ARG(n), ARG(taps), ARG(factor));
        times[burst] = (now() - started) / LAUNCHES;
        if (gate)
            CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
        CHECK(clFinish(queue));
    }
    qsort(times, BURSTS, sizeof *times, by_value);
    printf("%.3f\n", times[BURSTS / 2]);
    return fclose(output);
}
