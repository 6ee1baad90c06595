/* Python's integer arithmetic, for a space's expressions. Both sides of a choice may be computed, so
 * no function here traps: a division by zero gives zero, and an overflow is noted in the values. */

/* What a space's expressions can use. */
typedef struct {
    const long long *size, *config;
    const struct cltune_device *device;
    int dtype, overflow;
} cltune_values;

static inline long long cltune_min(long long a, long long b) { return b < a ? b : a; }
static inline long long cltune_max(long long a, long long b) { return b > a ? b : a; }

static inline long long cltune_floor_div(long long a, long long b)
{
    return b ? a / b - (a % b != 0 && (a < 0) != (b < 0)) : 0;
}

static inline long long cltune_ceil_div(long long a, long long b) { return -cltune_floor_div(-a, b); }
static inline long long cltune_mod(long long a, long long b) { return a - b * cltune_floor_div(a, b); }
static inline long long cltune_gcd(long long a, long long b) { return b ? cltune_gcd(b, a % b) : llabs(a); }
static inline long long cltune_bit_count(long long a) { return a ? llabs(a % 2) + cltune_bit_count(a / 2) : 0; }
static inline long long cltune_bit_length(long long a) { return a ? 1 + cltune_bit_length(a / 2) : 0; }
static inline long long cltune_power_of_two(long long n) { return n < 0 ? 0 : n < 63 ? 1LL << n : LLONG_MAX; }
static inline long long cltune_trunc(double x) { return x > -9e18 && x < 9e18 ? (long long)x : LLONG_MAX - 1; }
static inline long long cltune_floor(double x) { return cltune_trunc(x) - (x < (double)cltune_trunc(x)); }
static inline long long cltune_ceil(double x) { return -cltune_floor(-x); }

static inline long long cltune_overflow(cltune_values *v)
{
    v->overflow = 1;
    return 0;
}

static inline long long cltune_plus(cltune_values *v, long long a, long long b)
{
    return (b > 0 ? a > LLONG_MAX - b : a < -LLONG_MAX - b) ? cltune_overflow(v) : a + b;
}

static inline long long cltune_minus(cltune_values *v, long long a, long long b) { return cltune_plus(v, a, -b); }

static inline long long cltune_times(cltune_values *v, long long a, long long b)
{
    return b && llabs(a) > LLONG_MAX / llabs(b) ? cltune_overflow(v) : a * b;
}
