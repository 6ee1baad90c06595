/* An OpenCL program for the layer's tests: `scenes SCENE [N [K]]`. It prints what it sees and computes.
 * OPTIONS has more compiler options, and PREAMBLE comes before the source.
 */

#define CL_TARGET_OPENCL_VERSION 300
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include <CL/cl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SOURCE(...) #__VA_ARGS__
#define CHECK(call) check(call, #call)
#define SET(kernel, at, value) CHECK(clSetKernelArg(kernel, at, sizeof(value), &(value)))

static const char *source = "\n#ifndef BIAS\n#define BIAS 1\n#endif\n" SOURCE(
    __kernel void sums(__global const int *in, __global int *out, int n, int k)
    {
        int i = get_global_id(0), sum = BIAS;
        if (i >= n)
            return;
        for (int j = 0; j < k; j++)
            sum += in[i] * j % 1009;
        out[i] = sum;
    }

    __kernel void plane(__global const float *in, __global float *out, int width)
    {
        int x = get_global_id(0), y = get_global_id(1);
        float sum = get_global_offset(0) + 2 * get_global_size(1);
        for (int j = 0; j < 20; j++)
            sum += in[y * width + x] * j;
        out[y * width + x] = sum;
    }

    __kernel void reverse(__global const int *in, __global int *out, __local int *tile)
    {
        int own = get_local_id(0);
        tile[own] = in[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        out[get_global_id(0)] = tile[get_local_size(0) - 1 - own];
    }

    __kernel void mirror(__read_only image2d_t in, sampler_t sampler, __write_only image2d_t out)
    {
        int x = get_global_id(0), y = get_global_id(1);
        write_imagef(out, (int2)(x, y), read_imagef(in, sampler, (int2)(70 - x, y)));
    }

    __kernel void address(__global const int *in, __global int *out, int n, int k)
    {
        out[get_global_id(0)] = (int)((ulong)out >> 4);
    }

    __kernel void talk(__global const int *in, __global int *out, int n, int k)
    {
        out[get_global_id(0)] = 1;
        if (get_global_id(0) == 0)
            printf("hello\n");
    }
);

static cl_context context;
static cl_device_id device;
static cl_command_queue queue;
static cl_program program;
static cl_event was_launched;
static int n = 4096, k = 50;
static size_t bytes;

static void check(cl_int status, const char *what)
{
    if (status != CL_SUCCESS) {
        fprintf(stderr, "%s failed with %d\n", what, status);
        exit(1);
    }
}

static cl_program from_source(void)
{
    const char *parts[] = {getenv("PREAMBLE") ?: "", source};
    return clCreateProgramWithSource(context, 2, parts, NULL, NULL);
}

static void build(void)
{
    program = from_source();
    CHECK(clBuildProgram(program, 1, &device, getenv("OPTIONS"), NULL, NULL));
}

/* It never writes its cache again. Without `falls_back`, it fails if that does not load. */
static void build_with_a_cache(int falls_back)
{
    static unsigned char binary[1 << 24];
    const unsigned char *start = binary;
    FILE *file = fopen("cache.bin", "rb");
    size_t size = file ? fread(binary, 1, sizeof binary, file) : 0;
    cl_int status = -1;
    if (file) {
        fclose(file);
        program = clCreateProgramWithBinary(context, 1, &device, &size, &start, NULL, &status);
        status = status ?: clBuildProgram(program, 1, &device, NULL, NULL, NULL);
    }
    if (file && (!status || !falls_back))
        return CHECK(status);
    const size_t only_sums = strstr(source, "__kernel void plane") - source;
    program = clCreateProgramWithSource(context, 1, &source, &only_sums, NULL);
    CHECK(clBuildProgram(program, 1, &device, getenv("OPTIONS"), NULL, NULL));
    if (file)
        return;
    CHECK(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL));
    CHECK(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof start, &start, NULL));
    file = fopen("cache.bin", "wb");
    fwrite(binary, 1, size, file);
    fclose(file);
}

static cl_mem numbers(cl_mem_flags flags)
{
    int *values = malloc(2 * bytes);
    for (size_t at = 0; at < 2 * bytes / sizeof *values; at++)
        values[at] = at * 7919 % 10007;
    cl_mem buffer = clCreateBuffer(context, flags | CL_MEM_COPY_HOST_PTR, 2 * bytes, values, NULL);
    free(values);
    return buffer;
}

static cl_mem part_of(cl_mem buffer, size_t start)
{
    return clCreateSubBuffer(buffer, 0, CL_BUFFER_CREATE_TYPE_REGION, &(cl_buffer_region){start, bytes}, NULL);
}

static unsigned checksum(const void *data, size_t size)
{
    unsigned sum = 0;
    for (size_t at = 0; at < size; at++)
        sum = sum * 31 + ((const unsigned char *)data)[at];
    return sum;
}

static void show(cl_command_queue own, cl_mem buffer, size_t size)
{
    void *data = malloc(size);
    CHECK(clEnqueueReadBuffer(own, buffer, CL_TRUE, 0, size, data, 0, NULL, NULL));
    printf("%08x\n", checksum(data, size));
    fflush(stdout);
    free(data);
}

static cl_kernel kernel_on(const char *name, cl_mem in, cl_mem out)
{
    cl_kernel kernel = clCreateKernel(program, name, NULL);
    SET(kernel, 0, in);
    SET(kernel, 1, out);
    SET(kernel, 2, n);
    SET(kernel, 3, k);
    return kernel;
}

static cl_int launch(cl_command_queue own, cl_kernel kernel, size_t offset, size_t local)
{
    const size_t global = (n + 63) / 64 * 64 - offset;
    return clEnqueueNDRangeKernel(own, kernel, 1, &offset, &global, local ? &local : NULL, 0, NULL, NULL);
}

static void run(const char *name, cl_mem in, cl_mem out, size_t offset, size_t local)
{
    cl_kernel kernel = kernel_on(name, in, out);
    for (int round = 0; round < 5; round++)
        CHECK(launch(queue, kernel, offset, local));
    show(queue, out, bytes);
    clReleaseKernel(kernel);
}

/* Each thread has its own queue and buffers, and now and then its own program. */
static void *in_a_thread(void *unused)
{
    cl_command_queue own = clCreateCommandQueueWithProperties(context, device, NULL, NULL);
    cl_mem in = numbers(0), out = numbers(0);
    for (int round = 0; round < 50; round++) {
        cl_kernel kernel = kernel_on("sums", in, out);
        CHECK(clRetainProgram(program));
        CHECK(launch(own, kernel, 0, 64));
        CHECK(clFinish(own));
        clReleaseKernel(kernel);
        CHECK(clReleaseProgram(program));
    }
    show(own, out, bytes);
    clReleaseMemObject(in);
    clReleaseMemObject(out);
    clReleaseCommandQueue(own);
    return unused;
}

static void events_and_errors(cl_mem in, cl_mem out)
{
    cl_kernel kernel = clCreateKernel(program, "sums", NULL);
    printf("without arguments: %d\n", launch(queue, kernel, 0, 64));
    clReleaseKernel(kernel);
    kernel = kernel_on("sums", in, out);
    printf("an odd group: %d\n", launch(queue, kernel, 0, 63));
    printf("one argument too many: %d\n", clSetKernelArg(kernel, 4, sizeof n, &n));
    size_t global = n, local = 64;
    cl_event gate = clCreateUserEvent(context, NULL), done;
    cl_int status;
    cl_uint type, count;
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &global, &local, 1, &gate, &done));
    CHECK(clGetEventInfo(done, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL));
    CHECK(clGetEventInfo(done, CL_EVENT_COMMAND_TYPE, sizeof type, &type, NULL));
    CHECK(clGetKernelInfo(kernel, CL_KERNEL_NUM_ARGS, sizeof count, &count, NULL));
    printf("waits: %d, command: %x, arguments: %u\n", status > CL_RUNNING, type, count);
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    CHECK(clWaitForEvents(1, &done));
    show(queue, out, bytes);
    clReleaseEvent(done);
    clReleaseEvent(gate);
    clReleaseKernel(kernel);
}

static void launch_and_tell(cl_event event, cl_int status, void *kernel)
{
    CHECK(launch(queue, kernel, 0, 64));
    CHECK(clSetUserEventStatus(was_launched, CL_COMPLETE));
}

/* The driver's own thread calls back, so no command can finish meanwhile. */
static void in_a_callback(cl_mem in, cl_mem out)
{
    cl_kernel kernel = kernel_on("sums", in, out);
    cl_event gate = clCreateUserEvent(context, NULL), filled;
    was_launched = clCreateUserEvent(context, NULL);
    CHECK(clEnqueueFillBuffer(queue, out, &k, sizeof k, 0, bytes, 1, &gate, &filled));
    CHECK(clSetEventCallback(filled, CL_COMPLETE, launch_and_tell, kernel));
    CHECK(clSetUserEventStatus(gate, CL_COMPLETE));
    CHECK(clWaitForEvents(1, &was_launched));
    show(queue, out, bytes);
    clReleaseKernel(kernel);
}

static void images(void)
{
    enum { SIDE = 64 };
    static unsigned char pixels[SIDE * SIDE * 4];
    for (size_t at = 0; at < sizeof pixels; at++)
        pixels[at] = at * 37 % 251;
    const cl_image_format format = {CL_RGBA, CL_UNORM_INT8};
    const cl_image_desc shape = {.image_type = CL_MEM_OBJECT_IMAGE2D, .image_width = SIDE, .image_height = SIDE};
    cl_mem in = clCreateImage(context, CL_MEM_READ_ONLY | CL_MEM_COPY_HOST_PTR, &format, &shape, pixels, NULL);
    cl_mem out = clCreateImage(context, CL_MEM_WRITE_ONLY, &format, &shape, NULL, NULL);
    cl_sampler sampler = clCreateSampler(context, CL_FALSE, CL_ADDRESS_CLAMP_TO_EDGE, CL_FILTER_NEAREST, NULL);
    cl_kernel kernel = clCreateKernel(program, "mirror", NULL);
    SET(kernel, 0, in);
    SET(kernel, 1, sampler);
    SET(kernel, 2, out);
    const size_t origin[3] = {0}, region[] = {SIDE, SIDE, 1};
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 2, NULL, region, NULL, 0, NULL, NULL));
    CHECK(clEnqueueReadImage(queue, out, CL_TRUE, origin, region, 0, 0, pixels, 0, NULL, NULL));
    printf("%08x\n", checksum(pixels, sizeof pixels));
    clReleaseKernel(kernel);
}

static void plane(void)
{
    int width = 128;
    static float values[128 * 128];
    for (int at = 0; at < width * width; at++)
        values[at] = at % 101;
    cl_mem in = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof values, values, NULL);
    cl_mem out = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof values, values, NULL);
    cl_kernel kernel = clCreateKernel(program, "plane", NULL);
    SET(kernel, 0, in);
    SET(kernel, 1, out);
    SET(kernel, 2, width);
    const size_t offset[] = {k % 13, 3}, global[] = {100 - k % 7, 71 + k % 5};
    CHECK(clEnqueueNDRangeKernel(queue, kernel, 2, offset, global, NULL, 0, NULL, NULL));
    show(queue, out, sizeof values);
    clReleaseKernel(kernel);
}

/* Moves whole buffers for each launch of a short kernel. */
static void frames(void)
{
    int *host = calloc(1, bytes);
    cl_mem in = clCreateBuffer(context, CL_MEM_READ_ONLY, bytes, NULL, NULL);
    cl_mem out = clCreateBuffer(context, CL_MEM_WRITE_ONLY, bytes, NULL, NULL);
    cl_kernel kernel = kernel_on("sums", in, out);
    for (int frame = 0; frame < 20; frame++) {
        host[frame] = frame;
        CHECK(clEnqueueWriteBuffer(queue, in, CL_TRUE, 0, bytes, host, 0, NULL, NULL));
        CHECK(launch(queue, kernel, 0, 64));
        CHECK(clEnqueueReadBuffer(queue, out, CL_TRUE, 0, bytes, host, 0, NULL, NULL));
    }
    cl_mem_flags flags;
    CHECK(clGetMemObjectInfo(in, CL_MEM_FLAGS, sizeof flags, &flags, NULL));
    printf("%08x, flags %x\n", checksum(host, bytes), (unsigned)flags);
    clReleaseKernel(kernel);
    clReleaseMemObject(in);
    clReleaseMemObject(out);
    free(host);
}

#define SCENE(name) (!strcmp(argv[1], name))

int main(int argc, char **argv)
{
    n = argc > 2 ? atoi(argv[2]) : n;
    k = argc > 3 ? atoi(argv[3]) : k;
    bytes = (n + 63) / 64 * 64 * sizeof(int);
    if (SCENE("children") && fork() && fork())
        return wait(NULL) < 0 || wait(NULL) < 0;
    cl_platform_id platforms[8];
    cl_uint count;
    CHECK(clGetPlatformIDs(8, platforms, &count));
    for (cl_uint at = 0; at < count && !device; at++)
        clGetDeviceIDs(platforms[at], CL_DEVICE_TYPE_CPU, 1, &device, NULL);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    if (SCENE("nothing"))
        return 0;
    if (SCENE("cache") || SCENE("trusted_cache")) {
        build_with_a_cache(SCENE("cache"));
    } else if (SCENE("linked")) {
        cl_program part = from_source();
        CHECK(clCompileProgram(part, 1, &device, "-DBIAS=2", 0, NULL, NULL, NULL, NULL));
        program = clLinkProgram(context, 1, &device, NULL, 1, &part, NULL, NULL, NULL);
        clReleaseProgram(part);
    } else {
        build();
    }

    cl_mem in = numbers(SCENE("hidden") ? CL_MEM_HOST_NO_ACCESS : 0), out = numbers(0);
    if (SCENE("rebuilt")) {
        CHECK(clBuildProgram(program, 1, &device, "-DBIAS=7", NULL, NULL));
        run("sums", in, out, 0, 64);
    } else if (SCENE("in_place")) {
        run("sums", out, out, 0, 64);
    } else if (SCENE("parts") || SCENE("overlap")) {
        run("sums", part_of(out, 0), part_of(out, SCENE("parts") ? bytes : 1024), 0, 64);
    } else if (SCENE("one_array")) {
        char *host = calloc(2, bytes);
        run("sums", clCreateBuffer(context, CL_MEM_USE_HOST_PTR, bytes, host, NULL),
            clCreateBuffer(context, CL_MEM_USE_HOST_PTR, bytes, host + 1024, NULL), 0, 64);
    } else if (SCENE("offset") || SCENE("any_group") || SCENE("other_group")) {
        run("sums", in, out, SCENE("offset") ? 128 : 0, SCENE("any_group") ? 0 : SCENE("offset") ? 64 : 32);
    } else if (SCENE("address") || SCENE("talk")) {
        run(argv[1], in, out, 0, 64);
    } else if (SCENE("steps") || SCENE("clone") || SCENE("shared")) {
        cl_kernel kernel = kernel_on("sums", in, out), clone = clCloneKernel(kernel, NULL);
        if (SCENE("shared"))
            CHECK(clSetKernelArgSVMPointer(kernel, 0, memset(clSVMAlloc(context, 0, bytes, 0), 0, bytes)));
        for (int step = k; step < k + 5; step++) {
            SET(kernel, 3, step);
            CHECK(launch(queue, SCENE("clone") ? clone : kernel, 0, 64));
        }
        show(queue, out, bytes);
        clReleaseKernel(kernel);
        clReleaseKernel(clone);
    } else if (SCENE("local")) {
        cl_kernel kernel = clCreateKernel(program, "reverse", NULL);
        SET(kernel, 0, in);
        SET(kernel, 1, out);
        CHECK(clSetKernelArg(kernel, 2, 64 * sizeof(int), NULL));
        CHECK(launch(queue, kernel, 0, 64));
        show(queue, out, bytes);
        clReleaseKernel(kernel);
    } else if (SCENE("threads")) {
        pthread_t threads[4];
        for (int at = 0; at < 4; at++)
            pthread_create(&threads[at], NULL, in_a_thread, NULL);
        for (int at = 0; at < 4; at++)
            pthread_join(threads[at], NULL);
    } else if (SCENE("events")) {
        events_and_errors(in, out);
    } else if (SCENE("callback")) {
        in_a_callback(in, out);
    } else if (SCENE("images")) {
        images();
    } else if (SCENE("plane")) {
        plane();
    } else if (SCENE("frames")) {
        frames();
    } else {
        run("sums", in, out, 0, 64);
    }
    if (SCENE("crash"))
        *(volatile int *)8 = 0;
    while (SCENE("forever"))
        pause();
    clReleaseMemObject(in);
    clReleaseMemObject(out);
    clReleaseProgram(program);
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
    /* It stands for a program that checks its floats bit for bit. */
    return SCENE("picky") && getenv("CLTUNE_WINNERS") && *getenv("CLTUNE_WINNERS") ? 3 : 0;
}
