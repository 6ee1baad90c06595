/* For the number of a header, prints the milliseconds of its call. "headers.h" lists them in EACH. */
#include "common.h"

#include "headers.h"

int main(int count, char **words)
{
    cl_device_id device = device_named(words);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    const int height = atoi(words[3]), width = atoi(words[4]), taps = atoi(words[5]);
    const size_t pixels = (size_t)height * width;
    float *image = drawn(pixels), *weights = drawn((size_t)taps * taps), *out = drawn(pixels);
    int wanted;
    (void)count;
#define CREATE(number, name) name##_state name; OK(name##_create(&name, context, device, height, width, taps));
    EACH(CREATE)
    while (scanf("%d", &wanted) == 1) {
        /* As in a search, each call has new inputs. */
        for (size_t i = 0; i < pixels; i++)
            image[i] = 1 - image[i];
        const double started = now_ms();
#define RUN(number, name) if (wanted == number) OK(name##_run(&name, image, weights, out));
        EACH(RUN)
        printf("%f\n", now_ms() - started);
    }
    return 0;
}
