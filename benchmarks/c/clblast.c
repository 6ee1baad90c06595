/* For a shape, prints how far the two results differ. Then, for each round, it prints the microseconds
 * of a call of gemm.h, and of CLBlast's routines for that shape. The data stays on the device. */
#include "common.h"

#include <clblast_c.h>
#include <math.h>

#include "gemm.h"

enum { HEADER, GEMM, GEMM_WITH_TEMP, GEMV, WAYS };
static gemm_state state;
static cl_command_queue queue;
static cl_mem a, b, out, temp;
static long m, n, k, batch, a_transposed, b_transposed;

static void call(int way)
{
    const CLBlastLayout rows = CLBlastLayoutRowMajor;
    const CLBlastTranspose yes = CLBlastTransposeYes, no = CLBlastTransposeNo;
    const CLBlastTranspose ta = a_transposed ? yes : no, tb = b_transposed ? yes : no;
    const size_t lda = a_transposed ? m : k, ldb = b_transposed ? k : n;
    if (way == HEADER)
        OK(gemm_enqueue(&state, queue, a, b, out, 0, NULL, NULL));
    else if (batch > 1)
        OK(CLBlastSgemmStridedBatched(rows, ta, tb, m, n, k, 1, a, 0, lda, m * k, b, 0, ldb, k * n, 0, out, 0, n, m * n, batch, &queue, NULL));
    else if (way == GEMV && n == 1)
        OK(CLBlastSgemv(rows, no, m, k, 1, a, 0, k, b, 0, 1, 0, out, 0, 1, &queue, NULL));
    else if (way == GEMV)
        OK(CLBlastSgemv(rows, yes, k, n, 1, b, 0, n, a, 0, 1, 0, out, 0, 1, &queue, NULL));
    else
        OK(CLBlastSgemmWithTempBuffer(rows, ta, tb, m, n, k, 1, a, 0, lda, b, 0, ldb, 0, out, 0, n, &queue, NULL,
                                      way == GEMM_WITH_TEMP ? temp : NULL));
}

static double burst_us(int way, int count)
{
    const double started = now_ms();
    for (int i = 0; i < count; i++)
        call(way);
    OK(clFinish(queue));
    return (now_ms() - started) * 1e3 / count;
}

static cl_mem filled(cl_context context, size_t count)
{
    cl_int error;
    float *values = drawn(count);
    cl_mem buffer = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, count * sizeof *values, values, &error);
    OK(error);
    free(values);
    return buffer;
}

static float *result_of(int way, size_t count)
{
    float *values = drawn(count);
    OK(clEnqueueWriteBuffer(queue, out, CL_TRUE, 0, count * sizeof *values, values, 0, NULL, NULL));
    call(way);
    OK(clEnqueueReadBuffer(queue, out, CL_TRUE, 0, count * sizeof *values, values, 0, NULL, NULL));
    return values;
}

int main(int count, char **words)
{
    cl_device_id device = device_named(words);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    (void)count;
    OK(gemm_create(&state, context, device, 1, 1, 1));
    while (scanf("%ld %ld %ld %ld %ld %ld", &m, &n, &k, &batch, &a_transposed, &b_transposed) == 6) {
        const int ways = batch > 1 ? GEMM + 1 : m == 1 || n == 1 ? WAYS : GEMV;
        const size_t outputs = batch * m * n;
        size_t temp_bytes = 0;
        int bursts[WAYS];
        double difference = 0;
        OK(gemm_resize_all(&state, m, n, k, batch, a_transposed, b_transposed));
        OK(CLBlastSGemmTempBufferSize(CLBlastLayoutRowMajor, a_transposed ? CLBlastTransposeYes : CLBlastTransposeNo,
                                      b_transposed ? CLBlastTransposeYes : CLBlastTransposeNo, m, n, k, 0, a_transposed ? m : k,
                                      0, b_transposed ? k : n, 0, n, &queue, &temp_bytes));
        a = filled(context, batch * m * k), b = filled(context, batch * k * n);
        out = filled(context, outputs), temp = filled(context, temp_bytes / 4 + 1);
        float *ours = result_of(HEADER, outputs);
        for (int way = 0; way < ways; way++) {
            float *theirs = result_of(way, outputs);
            for (size_t i = 0; i < outputs; i++) {
                const double apart = fabs(ours[i] - theirs[i]) / (fabs(theirs[i]) + 1e-3);
                difference = apart <= difference ? difference : apart;
            }
            free(theirs);
            bursts[way] = (int)ceil(5000 / burst_us(way, 1));
        }
        printf("%g\n", difference);
        for (int round = 0; round < atoi(words[3]); round++) {
            for (int way = 0; way < ways; way++) {
                /* A short burst goes twice, so that caches and clocks favour none. */
                if (bursts[way] > 1)
                    burst_us(way, bursts[way]);
                printf("%f ", burst_us(way, bursts[way]));
            }
            printf("\n");
        }
        free(ours);
        clReleaseMemObject(a), clReleaseMemObject(b), clReleaseMemObject(out), clReleaseMemObject(temp);
    }
    return gemm_release(&state);
}
