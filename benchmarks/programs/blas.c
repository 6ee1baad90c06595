/* CLBlast's products of matrices of SIZE x SIZE. The output is float32. */

#include "host.h"

#include <clblast_c.h>

int main(int argc, char **argv)
{
    start(argc, argv, "__kernel void unused(void) {}");
    const size_t n = size, bytes = n * n * sizeof(float);
    cl_mem a = buffer_of(bytes, random_floats(n * n, 0, 1)), b = buffer_of(bytes, random_floats(n * n, 0, 1));
    cl_mem c = buffer_of(bytes, calloc(1, bytes)), y = buffer_of(n * sizeof(float), calloc(n, sizeof(float)));
    for (int round = 0; round < 5; round++) {
        CHECK(CLBlastSgemm(CLBlastLayoutRowMajor, CLBlastTransposeNo, CLBlastTransposeNo, n, n, n, 1, a, 0, n, b, 0, n,
                           0, c, 0, n, &queue, NULL));
        CHECK(CLBlastSaxpy(n * n, 0.5f, a, 0, 1, c, 0, 1, &queue, NULL));
        CHECK(CLBlastSgemv(CLBlastLayoutRowMajor, CLBlastTransposeNo, n, n, 1, c, 0, n, b, 0, 1, 0, y, 0, 1, &queue, NULL));
    }
    save(c, bytes);
    save(y, n * sizeof(float));
    return fclose(output);
}
