<%namespace name="cl" file="shared.mako"/>\
// Arithmetic on registers. The constants are arguments, so that a compiler cannot fold them.
${cl.types(dtype, lanes)}

#define LANES (vec_t)(${", ".join(map(str, range(lanes)))})

// ${chains} independent chains hide the latency. With both constants 1, each counts its steps.
__kernel void multiply_add(__global vec_t *out, real factor, real addend, uint rounds)
{
    const vec_t start = LANES + (real)(get_global_id(0) % 64);
    vec_t ${", ".join(f"x{i} = start + {i}" for i in range(chains))};
    #pragma unroll 1
    for (uint round = 0; round < rounds; round++) {
% for _ in range(steps):
        ${" ".join(f"x{i} = x{i} * factor + addend;" for i in range(chains))}
% endfor
    }
    out[get_global_id(0)] = ${" + ".join(f"x{i}" for i in range(chains))};
}
% for function in functions:

// Sums over arguments from 0.5 to 3, which repeat every 64 rounds.
__kernel void sum_${function}(__global vec_t *out, real step, uint rounds)
{
    const vec_t start = (real)0.5 + (LANES + (real)(get_global_id(0) % 64)) * step / 4;
    vec_t sum = 0;
    real offset = 0;
    #pragma unroll 1
    for (uint round = 0; round < rounds; round += 8) {
        offset = round % 64 ? offset + 8 * step : 0;
        const vec_t x = start + offset;
        sum += ${" + ".join(f"{function}(x + {i} * step)" for i in range(8))};
    }
    out[get_global_id(0)] = sum;
}
% endfor
