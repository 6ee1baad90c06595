// Multiplies some rows by two matrices in turn. The data stays on the device between the two.
//
//     layers [ROWS]
#define CL_USE_DEPRECATED_OPENCL_1_2_APIS
#include "gemm.h"

#include <cstdio>
#include <vector>

static void require(cl_int error, const char *log = "")
{
    if (error != CL_SUCCESS) {
        std::fprintf(stderr, "OpenCL error %d\n%s", error, log);
        std::exit(1);
    }
}

// A GPU if there is one.
static cl_device_id find_device()
{
    const cl_device_type types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
    cl_platform_id platforms[16];
    cl_uint count = 0;
    cl_device_id device = nullptr;
    clGetPlatformIDs(16, platforms, &count);
    for (cl_device_type type : types)
        for (cl_uint i = 0; i < count && i < 16; i++)
            if (clGetDeviceIDs(platforms[i], type, 1, &device, nullptr) == CL_SUCCESS)
                return device;
    return nullptr;
}

static cl_mem filled(cl_context context, size_t count, float value)
{
    std::vector<float> values(count, value);
    cl_int error;
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, count * sizeof(float), values.data(), &error);
    require(error);
    return buffer;
}

int main(int count, char **words)
{
    const size_t rows = count > 1 ? std::strtoul(words[1], nullptr, 10) : 100, widths[] = {512, 256, 10};
    cl_device_id device = find_device();
    cl_int error;
    cl_context context = clCreateContext(nullptr, 1, &device, nullptr, nullptr, &error);
    require(error);
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, &error);
    require(error);

    gemm_state gemm;
    require(gemm_create(&gemm, context, device, rows, widths[1], widths[0]));
    cl_mem values = filled(context, rows * widths[0], 1);
    for (int layer = 0; layer < 2; layer++) {
        const size_t k = widths[layer], n = widths[layer + 1];
        cl_mem weights = filled(context, k * n, 2.0f / k), next = filled(context, rows * n, 0);
        cltune_choice choice;
        require(gemm_resize(&gemm, rows, n, k));
        error = gemm_prepare(&gemm, CLTUNE_ENQUEUE, &choice);
        require(error, gemm_build_log(&gemm));
        std::printf("%zu x %zu x %zu: %s, %s\n", rows, n, k, choice.match, choice.config);
        require(gemm_enqueue(&gemm, queue, values, weights, next, 0, nullptr, nullptr));
        clReleaseMemObject(values);
        clReleaseMemObject(weights);
        values = next;
    }
    std::vector<float> result(rows * widths[2]);
    require(clEnqueueReadBuffer(queue, values, CL_TRUE, 0, result.size() * sizeof(float), result.data(), 0, nullptr, nullptr));
    std::printf("Each result should be 4, and the last is %g.\n", result.back());

    clReleaseMemObject(values);
    require(gemm_release(&gemm));
    clReleaseCommandQueue(queue);
    clReleaseContext(context);
}
