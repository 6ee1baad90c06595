/* Written against the header of `cltune export --space damp.py --size any --name fade`. */
#include <stdio.h>
#include <string.h>

#include "fade.h"

#define REQUIRE(holds) if (!(holds)) { fprintf(stderr, "line %d\n", __LINE__); return 1; }
/* 0.99 to the power of 100 is 0.366. */
#define IS_DAMPED(value) ((value) > 0.365f && (value) < 0.367f)

int main(void)
{
    cl_platform_id platforms[16];
    cl_uint count = 0;
    cl_device_id device = NULL;
    REQUIRE(clGetPlatformIDs(16, platforms, &count) == CL_SUCCESS);
    while (count && clGetDeviceIDs(platforms[--count], CL_DEVICE_TYPE_CPU, 1, &device, NULL))
        ;
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);

    fade_state state;
    cltune_choice choice;
    REQUIRE(fade_create(&state, context, device, 10) == CL_SUCCESS);
    REQUIRE(fade_resize(&state, 0) == CL_INVALID_VALUE);
    REQUIRE(fade_resize(&state, 777) == CL_SUCCESS);
    REQUIRE(fade_prepare(&state, CLTUNE_RUN, &choice) == CL_SUCCESS);
    REQUIRE(!strcmp(choice.match, "default") && strstr(choice.config, "WG"));

    float y[777], *x = (float *)fade_alloc(&state, sizeof y);
    REQUIRE(x);
    for (int i = 0; i < 777; i++)
        x[i] = 1;
    REQUIRE(fade_run(&state, x, y) == CL_SUCCESS);
    REQUIRE(IS_DAMPED(y[0]) && IS_DAMPED(y[776]));

    cl_event done;
    cl_command_queue queue = clCreateCommandQueue(context, device, 0, NULL);
    cl_mem in = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof y, x, NULL);
    cl_mem out = clCreateBuffer(context, CL_MEM_READ_WRITE, sizeof y, NULL, NULL);
    memset(y, 0, sizeof y);
    REQUIRE(fade_enqueue(&state, queue, in, out, 0, NULL, &done) == CL_SUCCESS);
    REQUIRE(clEnqueueReadBuffer(queue, out, CL_TRUE, 0, sizeof y, y, 1, &done, NULL) == CL_SUCCESS);
    REQUIRE(IS_DAMPED(y[0]) && IS_DAMPED(y[776]));

    REQUIRE(fade_free(&state, y) == CL_INVALID_HOST_PTR);
    REQUIRE(fade_free(&state, x) == CL_SUCCESS);
    return fade_release(&state) != CL_SUCCESS;
}
