// Doubles x into y and counts its calls in z. Each FAULT but "none" and "sluggish" is broken.
#define none 0
#define sluggish 1
#define wild_pointer 2
#define endless_loop 3
#define endless_compile 4
#define writes_nothing 5
#define writes_half 6
#define one_nan 7
#define group_of_one 8
#define huge_tile 9
#define past_the_end 10
#define before_the_start 11
#define into_the_input 12
#define past_the_input 13
#define no_edge_guard 14
#define only_multiples_of_64 15
#define bad_syntax 16
#define counts_twice 17
#define slightly_off 18
#define unstated_tile 19

#if FAULT == endless_compile
#define TEN(x) x + x + x + x + x + x + x + x + x + x
#define MANY(x) TEN(TEN(TEN(x)))
#define ROW(x) MANY(MANY(x))
#if ROW(MANY(0))
#endif
#endif

__kernel
#if FAULT == group_of_one
__attribute__((reqd_work_group_size(1, 1, 1)))
#endif
void twice(__global float *y, __global float *x, __global int *z, __local float *tile, int n)
{
    const int i = get_global_id(0);
    if (i >= (FAULT == only_multiples_of_64 ? n / 64 * 64 : n) && FAULT != no_edge_guard)
        return;
    z[i] += FAULT == counts_twice ? 2 : 1;
    if (FAULT == writes_nothing || (FAULT == writes_half && i % 2))
        return;
    float value = x[i];
#if FAULT == sluggish
    // The result depends on this loop, because Mesa drops an empty one, even with `volatile`.
    float near_two = value;
    for (int turn = 0; turn < 20000; turn++)
        near_two = near_two / 2 + 1;
    if (near_two < 0)
        value = near_two;
#elif FAULT == wild_pointer
    *(volatile __global float *)((ulong)n * 8) = value;
#elif FAULT == endless_loop
    while (((volatile __global float *)x)[i] > 0)
        ;
#elif FAULT == unstated_tile
    volatile __local float own[1 << 24];
    own[i] = value;
    value = own[i];
#elif FAULT == bad_syntax
    value = undeclared;
#endif
    y[i] = FAULT == one_nan && i == 77 ? NAN : 2 * value;
    if (i == 0) {
        if (FAULT == past_the_end) y[n] = 0;
        if (FAULT == before_the_start) y[-1] = 0;
        if (FAULT == into_the_input) x[0] = 0;
        if (FAULT == past_the_input) x[n] += 1;
        if (FAULT == slightly_off) y[0] *= 1.001f;
    }
}
