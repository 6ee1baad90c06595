/* The usual host code of an OpenCL program. Nothing in this folder knows of cltune.
 *
 * Each program is run as `NAME SIZE OUTPUT [alias]`, and writes its results to the file OUTPUT.
 * With `alias`, some arguments share their memory. It takes a GPU if there is one.
 */

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SOURCE(...) #__VA_ARGS__
#define CHECK(call) check(call, #call)
#define ARG(value) {sizeof(value), &(value)}
#define LOCAL(bytes) {bytes, NULL}
#define SIZES(...) ((size_t[]){__VA_ARGS__})
#define LAUNCH(kernel, rank, offset, global, local, ...) \
    launch(kernel, rank, offset, global, local, (Arg[]){__VA_ARGS__, {0, NULL}})

typedef struct {
    size_t size;
    const void *value;
} Arg;

static cl_context context;
static cl_command_queue queue;
static cl_program program;
static int size, aliased;
static FILE *output;

static inline void check(cl_int status, const char *what)
{
    if (status != CL_SUCCESS) {
        fprintf(stderr, "%s failed with %d\n", what, status);
        exit(1);
    }
}

static inline void start(int argc, char **argv, const char *source)
{
    cl_platform_id platforms[8];
    cl_uint count;
    cl_device_id device = NULL;
    cl_int status;
    if (argc < 3 || (size = atoi(argv[1])) < 1 || !(output = fopen(argv[2], "wb"))) {
        fprintf(stderr, "usage: %s SIZE OUTPUT [alias]\n", argv[0]);
        exit(2);
    }
    aliased = argc > 3;
    CHECK(clGetPlatformIDs(8, platforms, &count));
    for (cl_uint at = 0; at < 2 * count && !device; at++)
        clGetDeviceIDs(platforms[at % count], at < count ? CL_DEVICE_TYPE_GPU : CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, &status);
    CHECK(status);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    CHECK(clBuildProgram(program, 1, &device, "", NULL, NULL));
}

static inline cl_kernel kernel_named(const char *name)
{
    cl_int status;
    cl_kernel kernel = clCreateKernel(program, name, &status);
    check(status, name);
    return kernel;
}

static inline cl_mem buffer_of(size_t bytes, void *data)
{
    cl_int status;
    cl_mem buffer = clCreateBuffer(context, CL_MEM_READ_WRITE | (data ? CL_MEM_COPY_HOST_PTR : 0), bytes, data, &status);
    CHECK(status);
    return buffer;
}

static inline void launch(cl_kernel kernel, int rank, size_t *offset, size_t *global, size_t *local, Arg *args)
{
    for (int at = 0; args[at].size; at++)
        CHECK(clSetKernelArg(kernel, at, args[at].size, args[at].value));
    for (int axis = 0; local && axis < rank; axis++)
        global[axis] = (global[axis] + local[axis] - 1) / local[axis] * local[axis];
    CHECK(clEnqueueNDRangeKernel(queue, kernel, rank, offset, global, local, 0, NULL, NULL));
}

static inline void save(cl_mem buffer, size_t bytes)
{
    void *data = malloc(bytes);
    CHECK(clEnqueueReadBuffer(queue, buffer, CL_TRUE, 0, bytes, data, 0, NULL, NULL));
    fwrite(data, 1, bytes, output);
    free(data);
}

static inline unsigned next_random(void)
{
    static unsigned long long state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 40;
}

static inline float *random_floats(size_t count, float low, float high)
{
    float *values = malloc(count * sizeof *values);
    for (size_t at = 0; at < count; at++)
        values[at] = low + (high - low) * (next_random() / 16777216.0f);
    return values;
}
