/* Runs batches through three dense layers of SIZE neurons. The output is float32. */

#include "host.h"

static const char *source = SOURCE(
    __kernel void dense(__global const float *x, __global const float *weights, __global float *y,
                        int rows, int width)
    {
        int col = get_global_id(0), row = get_global_id(1);
        if (row >= rows || col >= width)
            return;
        float sum = 0;
        for (int k = 0; k < width; k++)
            sum += x[row * width + k] * weights[k * width + col];
        y[row * width + col] = sum;
    }

    __kernel void activate(__global const float *x, __global const float *bias, __global float *y,
                           int count, int width)
    {
        int i = get_global_id(0);
        if (i < count)
            y[i] = tanh(x[i] + bias[i % width]);
    }

    __kernel void softmax(__global const float *x, __global float *y, int rows, int width)
    {
        int row = get_global_id(0);
        if (row >= rows)
            return;
        float most = -INFINITY, sum = 0;
        for (int k = 0; k < width; k++)
            most = fmax(most, x[row * width + k]);
        for (int k = 0; k < width; k++)
            sum += exp(x[row * width + k] - most);
        for (int k = 0; k < width; k++)
            y[row * width + k] = exp(x[row * width + k] - most) / sum;
    }
);

int main(int argc, char **argv)
{
    start(argc, argv, source);
    int width = size, rows = size, count = rows * width;
    const size_t bytes = count * sizeof(float);
    cl_kernel dense = kernel_named("dense"), activate = kernel_named("activate"), softmax = kernel_named("softmax");
    cl_mem weights = buffer_of(bytes, random_floats(count, -0.1f, 0.1f));
    cl_mem bias = buffer_of(width * sizeof(float), random_floats(width, -1, 1));
    cl_mem x = buffer_of(bytes, NULL);
    cl_mem y = buffer_of(bytes, NULL);
    float *inputs = random_floats(count + 8, 0, 1);
    for (int batch = 0; batch < 8; batch++) {
        CHECK(clEnqueueWriteBuffer(queue, x, CL_TRUE, 0, bytes, inputs + batch, 0, NULL, NULL));
        for (int layer = 0; layer < 3; layer++) {
            LAUNCH(dense, 2, NULL, SIZES(width, rows), SIZES(16, 16), ARG(x), ARG(weights), ARG(y), ARG(rows), ARG(width));
            cl_mem result = aliased ? y : x;
            LAUNCH(activate, 1, NULL, SIZES(count), SIZES(256), ARG(y), ARG(bias), ARG(result), ARG(count), ARG(width));
            if (aliased)
                y = x, x = result;
        }
        cl_mem result = aliased ? x : y;
        LAUNCH(softmax, 1, NULL, SIZES(rows), SIZES(64), ARG(x), ARG(result), ARG(rows), ARG(width));
        save(result, bytes);
    }
    printf("8 batches of %d rows\n", rows);
    return fclose(output);
}
