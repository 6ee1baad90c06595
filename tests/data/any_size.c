/* Checks gemm.h and convolution.h at seeded sizes, through `run` and through `enqueue`.
 *
 *     any_size DEVICE_NAME DRIVER_VERSION COUNT FILTER...
 */
#include <stdio.h>

#include "convolution.h"
#include "gemm.h"

#include "find_device.h"

#define REQUIRE(holds) if (!(holds)) { fprintf(stderr, "line %d\n", __LINE__); exit(1); }
#define OK(call) { const cl_int returned = (call); \
    if (returned != CL_SUCCESS) { fprintf(stderr, "line %d gave %d\n", __LINE__, returned); exit(1); } }

static cl_context context;
static cl_command_queue queue;
static unsigned long long seed = 1;

static int below(int end)
{
    seed = seed * 6364136223846793005ULL + 1442695040888963407ULL;
    return (int)((seed >> 33) % (unsigned)end);
}

/* From 1 to 2^bits, on a log scale. A third are round. */
static int length(int bits)
{
    const int top = 2 << below(bits), drawn = top - below(top / 2 + (top == 2));
    return drawn > 16 && !below(3) ? drawn / 16 * 16 : drawn;
}

static float *drawn(size_t count)
{
    float *values = (float *)malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++)
        values[i] = (float)below(2001) / 1000 - 1;
    return values;
}

static cl_mem uploaded(float *values, size_t count)
{
    cl_int error;
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, count * sizeof(float), values, &error);
    OK(error);
    return buffer;
}

/* Two inputs, the outputs of both calls, and the buffers of `enqueue`. */
typedef struct {
    float *x, *y, *out, *resident;
    cl_mem buffers[3];
    size_t count;
} arrays;

static arrays make(size_t x, size_t y, size_t out)
{
    arrays own = {drawn(x), drawn(y), drawn(out), drawn(out), {NULL, NULL, NULL}, out};
    own.buffers[0] = uploaded(own.x, x);
    own.buffers[1] = uploaded(own.y, y);
    own.buffers[2] = uploaded(own.out, out);
    return own;
}

static void download(arrays *own, cl_event done)
{
    OK(clEnqueueReadBuffer(queue, own->buffers[2], CL_TRUE, 0, own->count * sizeof(float), own->resident, 1, &done, NULL));
    OK(clReleaseEvent(done));
}

static void compare(const arrays *own, size_t at, double exact, double scale)
{
    const double host = own->out[at] - exact, resident = own->resident[at] - exact, bound = 1e-5 * (scale + 1e-3);
    REQUIRE(host <= bound && -host <= bound && resident <= bound && -resident <= bound);
}

static void discard(arrays *own)
{
    for (int i = 0; i < 3; i++)
        OK(clReleaseMemObject(own->buffers[i]));
    free(own->x), free(own->y), free(own->out), free(own->resident);
}

static void multiply(gemm_state *state, int m, int n, int k)
{
    arrays own = make((size_t)m * k, (size_t)k * n, (size_t)m * n);
    cltune_choice choice;
    cl_event done;
    OK(gemm_resize(state, m, n, k));
    OK(gemm_run(state, own.x, own.y, own.out));
    OK(gemm_enqueue(state, queue, own.buffers[0], own.buffers[1], own.buffers[2], 0, NULL, &done));
    download(&own, done);
    OK(gemm_prepare(state, CLTUNE_RUN, &choice));
    printf("gemm %dx%dx%d %s\n", m, n, k, choice.match);
    for (int row = 0; row < m; row++) {
        for (int column = 0; column < n; column++) {
            double sum = 0, scale = 0;
            for (int i = 0; i < k; i++) {
                const double term = (double)own.x[(size_t)row * k + i] * own.y[(size_t)i * n + column];
                sum += term, scale += term < 0 ? -term : term;
            }
            compare(&own, (size_t)row * n + column, sum, scale);
        }
    }
    discard(&own);
}

static void convolve(convolution_state *state, int height, int width, int taps)
{
    arrays own = make((size_t)height * width, (size_t)taps * taps, (size_t)height * width);
    cltune_choice choice;
    cl_event done;
    OK(convolution_resize(state, height, width, taps));
    OK(convolution_run(state, own.x, own.y, own.out));
    OK(convolution_enqueue(state, queue, own.buffers[0], own.buffers[1], own.buffers[2], 0, NULL, &done));
    download(&own, done);
    OK(convolution_prepare(state, CLTUNE_RUN, &choice));
    printf("convolution %dx%dx%d %s\n", height, width, taps, choice.match);
    for (int at = 0; at < height * width; at++) {
        double sum = 0, scale = 0;
        for (int i = 0; i < taps * taps; i++) {
            const int y = at / width + i / taps - taps / 2, x = at % width + i % taps - taps / 2;
            const double term = y < 0 || y >= height || x < 0 || x >= width ? 0 : (double)own.x[y * width + x] * own.y[i];
            sum += term, scale += term < 0 ? -term : term;
        }
        compare(&own, (size_t)at, sum, scale);
    }
    discard(&own);
}

int main(int count, char **words)
{
    gemm_state gemm;
    convolution_state convolution;
    REQUIRE(count >= 5);
    cl_device_id device = find_device(words[1], words[2]);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    queue = clCreateCommandQueue(context, device, 0, NULL);
    OK(gemm_create(&gemm, context, device, 1, 1, 1));
    OK(convolution_create(&convolution, context, device, 1, 1, atoi(words[4])));
    for (int turn = 0; turn < atoi(words[3]); turn++) {
        const int m = length(10), n = length(10), k = length((long long)m * n > 20000 ? 10 : 14);
        multiply(&gemm, m, n, k);
        const int taps = atoi(words[4 + below(count - 4)]), height = length(11), width = length(11);
        convolve(&convolution, height, width, taps);
    }
    printf("log: %s%s\n", gemm_build_log(&gemm), convolution_build_log(&convolution));
    OK(gemm_release(&gemm));
    OK(convolution_release(&convolution));
    OK(clReleaseCommandQueue(queue));
    OK(clReleaseContext(context));
    return 0;
}
