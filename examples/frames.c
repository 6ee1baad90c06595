/*
 * Blurs raw 8-bit grey frames from standard input to standard output.
 *
 *     cltune export --space convolution --size 1080x1920x5 --dtype uint8 --out convolution.h
 *     cc -O2 -I. frames.c -o frames -lOpenCL
 *     ffmpeg -i in.mp4 -f rawvideo -pix_fmt gray - | ./frames > blurred.raw
 */
#include <stdio.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

#include "convolution.h"

enum { HEIGHT = CONVOLUTION_SIZE_height, WIDTH = CONVOLUTION_SIZE_width, TAPS = 5 };

/* As cltune does by default: a GPU if there is one. */
static cl_device_id find_device(void)
{
    const cl_device_type types[] = {CL_DEVICE_TYPE_GPU, CL_DEVICE_TYPE_ALL};
    cl_platform_id platforms[16];
    cl_uint count = 0;
    cl_device_id device;
    clGetPlatformIDs(16, platforms, &count);
    for (int type = 0; type < 2; type++)
        for (cl_uint i = 0; i < count && i < 16; i++)
            if (clGetDeviceIDs(platforms[i], types[type], 1, &device, NULL) == CL_SUCCESS)
                return device;
    return NULL;
}

int main(void)
{
#ifdef _WIN32
    /* Or each byte 10 would be written as 13 and 10. */
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    const float bell[TAPS] = {1, 4, 6, 4, 1};
    float weights[TAPS * TAPS];
    for (int i = 0; i < TAPS * TAPS; i++)
        weights[i] = bell[i / TAPS] * bell[i % TAPS] / 256;

    cl_uchar *frame = malloc(HEIGHT * WIDTH), *blurred = malloc(HEIGHT * WIDTH);
    convolution_state state;
    cl_int error = convolution_create(&state, NULL, find_device(), HEIGHT, WIDTH, TAPS);
    while (error == CL_SUCCESS && frame && fread(frame, HEIGHT * WIDTH, 1, stdin) == 1) {
        error = convolution_run(&state, frame, weights, blurred);
        if (error == CL_SUCCESS)
            fwrite(blurred, HEIGHT * WIDTH, 1, stdout);
    }
    if (error != CL_SUCCESS)
        fprintf(stderr, "OpenCL error %d\n", error);
    convolution_release(&state);
    free(frame);
    free(blurred);
    return error != CL_SUCCESS;
}
