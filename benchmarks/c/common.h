/* What the benchmarks' C programs share. Each answers the lines on its standard input. */
#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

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

/* The first two arguments are the numbers of the platform and of the device. */
static cl_device_id device_named(char **words)
{
    cl_platform_id platforms[16];
    cl_device_id devices[16];
    OK(clGetPlatformIDs(16, platforms, NULL));
    OK(clGetDeviceIDs(platforms[atoi(words[1])], CL_DEVICE_TYPE_ALL, 16, devices, NULL));
    setvbuf(stdout, NULL, _IOLBF, 0);
    return devices[atoi(words[2])];
}
