/* Written against the header of `cltune export --space convolution --size 24x40x3`. */
#include <stdio.h>

#include "convolution.h"

#define REQUIRE(holds) if (!(holds)) { fprintf(stderr, "line %d\n", __LINE__); return 1; }

enum { HEIGHT = CONVOLUTION_SIZE_height, WIDTH = CONVOLUTION_SIZE_width };

int main(void)
{
    static float image[HEIGHT * WIDTH], out[HEIGHT * WIDTH];
    const float weights[] = {0, 0, 0, 0, 1, 2, 0, 0, 0};
    cl_platform_id platforms[16];
    cl_uint count = 0;
    cl_device_id device = NULL;
    convolution_state state;
    REQUIRE(CONVOLUTION_SIZE_filter == 3);
    REQUIRE(clGetPlatformIDs(16, platforms, &count) == CL_SUCCESS);
    while (count && clGetDeviceIDs(platforms[--count], CL_DEVICE_TYPE_CPU, 1, &device, NULL))
        ;
    for (int i = 0; i < HEIGHT * WIDTH; i++)
        image[i] = (float)i;

    cl_context contexts[] = {NULL, clCreateContext(NULL, 1, &device, NULL, NULL, NULL)};
    for (int turn = 0; turn < 2; turn++) {
        REQUIRE(convolution_create(&state, contexts[turn], device, 25, 40, 3) == CL_INVALID_VALUE);
        REQUIRE(convolution_release(&state) == CL_SUCCESS);
        REQUIRE(convolution_create(&state, contexts[turn], device, 24, 40, 3) == CL_SUCCESS);
        REQUIRE(convolution_run(&state, image, weights, image) == CL_MEM_COPY_OVERLAP);
        REQUIRE(convolution_run(&state, image, weights, out) == CL_SUCCESS);
        for (int i = 0; i < HEIGHT * WIDTH; i++)
            REQUIRE(out[i] == image[i] + (i % WIDTH < WIDTH - 1 ? 2 * image[i + 1] : 0));
        REQUIRE(convolution_release(&state) == CL_SUCCESS);
        REQUIRE(convolution_release(&state) == CL_SUCCESS);
    }
    return clReleaseContext(contexts[1]) != CL_SUCCESS;
}
