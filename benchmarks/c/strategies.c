/* For the number of a header and a kind of array, prints the milliseconds of a call.
 * "headers.h" lists the headers in EACH. */
#include "common.h"

#include <sys/mman.h>

#include "headers.h"

/* As NumPy allocates a large array, and so as in a search: in huge pages, where Linux has them. */
static float *drawn_like_numpy(size_t count)
{
    char *pages = aligned_alloc(4096, (count * sizeof(float) / 4096 + 2) * 4096);
#ifdef MADV_HUGEPAGE
    madvise(pages, count * sizeof(float), MADV_HUGEPAGE);
#endif
    float *plain = drawn(count), *values = memcpy(pages + 16, plain, count * sizeof(float));
    free(plain);
    return values;
}

int main(int count, char **words)
{
    cl_device_id device = device_named(words);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    const int height = atoi(words[3]), width = atoi(words[4]), taps = atoi(words[5]);
    const size_t pixels = (size_t)height * width;
    float *weights = drawn((size_t)taps * taps);
    float *images[] = {drawn_like_numpy(pixels), drawn(pixels)}, *outs[] = {drawn_like_numpy(pixels), drawn(pixels)};
    int wanted, kind;
    (void)count;
#define CREATE(number, name) name##_state name; OK(name##_create(&name, context, device, height, width, taps));
    EACH(CREATE)
    while (scanf("%d %d", &wanted, &kind) == 2) {
        /* As in a search, each call has new inputs. */
        for (size_t i = 0; i < pixels; i++)
            images[kind][i] = 1 - images[kind][i];
        const double started = now_ms();
#define RUN(number, name) if (wanted == number) OK(name##_run(&name, images[kind], weights, outs[kind]));
        EACH(RUN)
        printf("%f\n", now_ms() - started);
    }
    return 0;
}
