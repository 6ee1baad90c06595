/* Python's integer arithmetic, for expressions that cltune has printed as C. */
#ifndef CLTUNE_ARITHMETIC
#define CLTUNE_ARITHMETIC

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

static inline long long cltune_floor_div(long long a, long long b)
{
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline long long cltune_ceil_div(long long a, long long b)
{
    return -cltune_floor_div(-a, b);
}

static inline long long cltune_mod(long long a, long long b)
{
    return a - b * cltune_floor_div(a, b);
}

static inline long long cltune_gcd(long long a, long long b)
{
    return b ? cltune_gcd(b, a % b) : llabs(a);
}

#endif
