/* Finds the edges in frames that are SIZE pixels wide. The output is bytes. */

#include "host.h"

static const char *source = SOURCE(
    __kernel void blur(__global const uchar *in, __global uchar *out, int width, int height, int radius)
    {
        int x = get_global_id(0), y = get_global_id(1);
        if (x >= width || y >= height)
            return;
        int sum = 0;
        for (int dy = -radius; dy <= radius; dy++)
            for (int dx = -radius; dx <= radius; dx++)
                sum += in[clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1)];
        out[y * width + x] = sum / ((2 * radius + 1) * (2 * radius + 1));
    }

    __kernel void gradient(__global const uchar *in, __global uchar *out, int width, int height)
    {
        int x = get_global_id(0), y = get_global_id(1), i = y * width + x;
        if (x >= width || y >= height)
            return;
        if (x == 0 || y == 0 || x == width - 1 || y == height - 1) {
            out[i] = 0;
            return;
        }
        int gx = in[i - width + 1] + 2 * in[i + 1] + in[i + width + 1]
               - in[i - width - 1] - 2 * in[i - 1] - in[i + width - 1];
        int gy = in[i + width - 1] + 2 * in[i + width] + in[i + width + 1]
               - in[i - width - 1] - 2 * in[i - width] - in[i - width + 1];
        out[i] = min((int)(abs(gx) + abs(gy)), 255);
    }

    __kernel void overlay(__global const uchar *frame, __global const uchar *edges, __global uchar *out, int limit)
    {
        int i = get_global_id(0);
        out[i] = edges[i] > limit ? 255 : frame[i] / 2;
    }
);

int main(int argc, char **argv)
{
    start(argc, argv, source);
    int width = size, height = size * 9 / 16 + 1, radius = 2, limit = 60;
    const size_t bytes = (size_t)width * height;
    cl_kernel blur = kernel_named("blur"), gradient = kernel_named("gradient"), overlay = kernel_named("overlay");
    cl_mem frame = buffer_of(bytes, NULL);
    cl_mem soft = buffer_of(bytes, NULL);
    cl_mem edges = buffer_of(bytes, NULL);
    cl_mem shown = aliased ? frame : soft;
    unsigned char *film = malloc(bytes + 40), *screen = malloc(bytes);
    for (size_t at = 0; at < bytes + 40; at++)
        film[at] = (at % width / 37 + at / width / 23) % 2 * 120 + next_random() % 100;
    for (int number = 0; number < 40; number++) {
        CHECK(clEnqueueWriteBuffer(queue, frame, CL_FALSE, 0, bytes, film + number, 0, NULL, NULL));
        LAUNCH(blur, 2, NULL, SIZES(width, height), SIZES(16, 16), ARG(frame), ARG(soft), ARG(width), ARG(height), ARG(radius));
        LAUNCH(gradient, 2, NULL, SIZES(width, height), SIZES(16, 16), ARG(soft), ARG(edges), ARG(width), ARG(height));
        LAUNCH(overlay, 1, NULL, SIZES(bytes), NULL, ARG(frame), ARG(edges), ARG(shown), ARG(limit));
        CHECK(clEnqueueReadBuffer(queue, shown, CL_TRUE, 0, bytes, screen, 0, NULL, NULL));
        if (number % 10 == 9)
            fwrite(screen, 1, bytes, output);
    }
    printf("40 frames of %d x %d\n", width, height);
    return fclose(output);
}
