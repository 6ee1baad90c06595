/* Prints the milliseconds of a convolution from host to host. 1 asks for direct arrays, and 0 for
 * those from malloc. */
#include "common.h"

#include "convolution.h"

int main(int count, char **words)
{
    const int height = atoi(words[3]), width = atoi(words[4]), taps = atoi(words[5]);
    const size_t pixels = (size_t)height * width, bytes = pixels * sizeof(float);
    convolution_state state;
    (void)count;
    OK(convolution_create(&state, NULL, device_named(words), height, width, taps));
    float *weights = drawn((size_t)taps * taps);
    float *images[] = {drawn(pixels), convolution_alloc(&state, bytes)};
    float *outs[] = {drawn(pixels), convolution_alloc(&state, bytes)};
    memcpy(images[1], images[0], bytes);
    for (int is_direct; scanf("%d", &is_direct) == 1;) {
        const double started = now_ms();
        OK(convolution_run(&state, images[is_direct], weights, outs[is_direct]));
        printf("%f\n", now_ms() - started);
    }
    return 0;
}
