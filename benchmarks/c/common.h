/* What the benchmarks' C programs share. Each answers the lines on its standard input. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "find_device.h"

#define OK(call) do { const int code = (call); \
    if (code) { fprintf(stderr, "%s:%d gave %d\n", __FILE__, __LINE__, code); exit(1); } } while (0)

static double now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

static float *drawn(size_t count)
{
    float *values = malloc(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(rand() % 1000) / 1000;
    return values;
}

/* The first two arguments are the device's name and its driver's version. */
static cl_device_id device_named(char **words)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    return find_device(words[1], words[2]);
}
