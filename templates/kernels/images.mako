## What `convolution` and `separable` share. A row has `width` elements, as if it were grey.
<%namespace name="cl" file="shared.mako"/>
<%namespace name="edges" file="borders.mako"/>
<%!
    import numpy as np

    from tuner.search_spaces._images import computed_in, type_of_out
    from tuner.space.built_in_geometry import BORDERS

    def needs_repair(dtype, out_dtype, border):
        """Integer pixels are all finite, and a `cval` that is not suits only a float result."""
        return dtype.kind == "f" or (not border and type_of_out(dtype, out_dtype).kind == "f")
%>

## Declares the types, `frame_t`, `column_of`, and the conversions of each count of `lanes`.
<%def name="definitions(*counts)" buffered="True">\
<%
    result = type_of_out(dtype, out_dtype)
    real, out = cl.scalar(computed_in(dtype)), cl.scalar(result)
%>\
% if real == "double":
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
#define CHANNELS ${channels}
#define INLINE __attribute__((always_inline))
${cl.converter()}

typedef ${cl.scalar(dtype)} pixel_t;
typedef ${out} out_t;
typedef ${real} real;
typedef ${cl.vector(real, vec)} vec_t;

// The width and the pitches count elements, and not pixels.
typedef struct {
    int height, width;
    size_t pitch, out_pitch;
    real cval;
} frame_t;
% if device.kind == "cpu":
#define ROW(y) ((y) * frame.pitch)
#define OUT_ROW(y) ((y) * frame.out_pitch)
% else:
// Rows are adjacent, and the product of two ints needs fewer registers.
#define ROW(y) ((size_t)(y) * frame.width)
#define OUT_ROW(y) ROW(y)
% endif

${edges.resolver(BORDERS[border])}

int column_of(int x, int width)
{
% if channels == 1 or not border:
    return resolve(x, width);
% else:
    if ((uint)x < (uint)width)
        return x;
    const int channel = (x % CHANNELS + CHANNELS) % CHANNELS;
    return resolve((x - channel) / CHANNELS, width / CHANNELS) * CHANNELS + channel;
% endif
}
% for lanes in sorted({1, *counts}):
<% wide, narrow = cl.vector(real, lanes), cl.vector(out, lanes) %>
${wide} ${cl.vector("widened", lanes)}(${cl.vector(cl.scalar(dtype), lanes)} value)
{
    return ${"value" if lanes == 1 or dtype.kind == "f" else f"CONVERT(value, {wide})"};
}

${narrow} ${cl.vector("rounded", lanes)}(${wide} sum)
{
  % if result.kind == "f":
    return ${"sum" if out == real else f"convert_{narrow}(sum)"};
  % elif real == "double" or device.kind != "cpu":
    return convert_${narrow}_sat_rte(sum);
  % else:
<% least, most, whole = np.iinfo(result).min, np.iinfo(result).max, cl.vector("int", lanes) %>\
    // Adding 1.5 * 2^23 rounds to even, and leaves the result in the low bits. PoCL's conversion is slower.
    sum = sum > ${least}.0f ? sum : (${wide})(${least}.0f);
    ${whole} bits = as_${whole}(sum + 12582912.0f);
    bits = bits < 0x4B400000 + ${most} ? bits : (${whole})(0x4B400000 + ${most});
    return ${f"CONVERT(bits, {narrow})" if lanes > 1 else "bits"};
  % endif
}
% endfor

// Stores those lanes of a vector that lie in the image.
INLINE void put(vec_t sum, __global out_t *out, frame_t frame, int y, int x)
{
    if (y >= frame.height || x >= frame.width)
        return;
    __global out_t *target = out + OUT_ROW(y) + x;
% if vec == 1:
    *target = rounded(sum);
% elif device.kind != "cpu" and width * channels % vec == 0:
${cl.indent(store("sum", "target"))}\
% else:
    if (x + ${vec} <= frame.width) {
${cl.indent(store("sum", "target"), 2)}\
    } else {
        out_t lanes[${vec}];
        ${cl.store(vec, f"rounded{vec}(sum)", "lanes")};
        #pragma unroll 1
        for (int i = 0; i < frame.width - x; i++)
            target[i] = lanes[i];
    }
% endif
}\
</%def>

## Defines `pixel`, which reads one value inside or outside the image. `SOURCE` is the image's type.
<%def name="pixel(from_image=False)" buffered="True">\
INLINE real pixel(SOURCE image, frame_t frame, int y, int x, real outside)
{
% if border:
    y = resolve(y, frame.height);
    x = column_of(x, frame.width);
% endif
<% value = f"read_image{'f' if dtype.kind == 'f' else 'ui'}(image, zero_outside, (int2)(x, y)).x" if from_image else "image[ROW(y) + x]" %>\
% if border:
    return ${value};
% elif from_image:
    const real value = ${value};
    return outside == 0 || ((uint)y < (uint)frame.height && (uint)x < (uint)frame.width) ? value : outside;
% else:
    return y >= 0 && y < frame.height && x >= 0 && x < frame.width ? ${value} : outside;
% endif
}
</%def>

## Defines `repair`. The fast code multiplies by every weight, and 0 times a NaN or an infinity is
## NaN. So a work-item whose sums are not finite makes them again, and skips what SciPy skips.
## The body is a loop that adds up `sum` at `y` and `x`. `filters` has the length of each filter,
## and `starts` the number of a work-item's vectors in a row, and the step between them.
<%def name="repair(filters, space, starts=(1, 0), from_image=False)">\
% if needs_repair(dtype, out_dtype, border):
<%
    # Single values need the fewest registers, and a GPU reserves those for the fast code too.
    lanes = vec if device.kind == "cpu" and not from_image else 1
    # An integer gets 0 for a NaN. `rounded` gives its least value on a CPU, which is faster, and
    # NVIDIA's conversion from double gives a large one.
    kind = type_of_out(dtype, out_dtype).kind
    clears_nan = (device.kind == "cpu" and kind == "i") or (dtype == "float64" and kind != "f")
%>\

// SciPy skips a weight up to this size.
#define NEGLIGIBLE ((real)0x1p-52f)
typedef ${cl.vector(cl.scalar(computed_in(dtype)), lanes)} part_t;

// The values for one weight. Beside a negligible weight, a NaN or an infinity counts as 0.
INLINE part_t tap(SOURCE image, frame_t frame, int y, int x, real weight)
{
  % if lanes == 1:
    const real v = pixel(image, frame, y, x, frame.cval);
  % else:
    part_t v;
    if (y >= 0 && y < frame.height && x >= 0 && x + ${lanes} <= frame.width) {
        v = ${load(lanes, "image + ROW(y) + x", False)};
    } else {
        real lanes[${lanes}];
        #pragma unroll 1
        for (int i = 0; i < ${lanes}; i++)
            lanes[i] = pixel(image, frame, y, x + i, frame.cval);
        v = ${cl.load(lanes, "lanes")};
    }
  % endif
    if (fabs(weight) <= NEGLIGIBLE)
        return v - v == 0 ? v : (part_t)0;
    return v;
}

// Also false if the sum of the lanes overflows, which costs only time.
INLINE bool is_finite(vec_t sum${vec})
{
  % for half in (n for n in (8, 4, 2, 1) if n < vec):
    const ${cl.vector(cl.scalar(computed_in(dtype)), half)} sum${half} = sum${2 * half}.lo + sum${2 * half}.hi;
  % endfor
    return fabs(sum1) < INFINITY;
}

// Writes a work-item's outputs again, without the NaNs that came through weights of zero.
${"INLINE" if from_image else "__attribute__((noinline, cold))"}
void repair(SOURCE image, ${"".join(f"{space} real *{name}, " for name in filters)}__global out_t *out,
            int height, int width, long pitch, long out_pitch, real cval, int first_y, int first_x, int end)
{
    const frame_t frame = {height, width, pitch, out_pitch, cval};
  % if not clears_nan:
    % for name, length in filters.items():
    real least_${name} = INFINITY;
    #pragma unroll 1
    for (int i = 0; i < ${length}; i++)
        least_${name} = fabs(${name}[i]) < least_${name} ? fabs(${name}[i]) : least_${name};
    % endfor
    if (${" * ".join(f"least_{name}" for name in filters)} > NEGLIGIBLE)
        return;
  % endif

    #pragma unroll 1
    for (int y = first_y; y < min(first_y + ${tile_y}, height); y++) {
        #pragma unroll 1
        for (int i = 0; i < ${starts[0] * vec}; i += ${lanes}) {
            const int x = first_x + ${f"i / {vec} * {starts[1]} + i % {vec}" if starts[0] > 1 else "i"};
            if (x >= end)
                break;
            part_t sum = 0;
            #pragma unroll 1
${cl.indent(capture(caller.body), 3)}\
  % if clears_nan:
            sum = sum == sum ? sum : (part_t)0;
  % endif
            ${"put(sum, out, frame, y, x)" if lanes > 1 else "out[OUT_ROW(y) + x] = rounded(sum)"};
        }
    }
}
% endif
</%def>

## Adds the sums of the tile's row `ty` to `total`, which shows whether any is not finite.
## A NaN reaches as many rows as the filter has, so a few rows are enough.
<%def name="watch(ty, sum)" buffered="True">\
% if dtype.kind == "f" and (ty % filter == 0 or ty == tile_y - 1):
total += ${sum};
% endif
</%def>

## Calls `repair` for the columns from `x` up to `end`, if needed.
<%def name="check(filters, x='x', end='width')" buffered="True">\
% if needs_repair(dtype, out_dtype, border):
if (${"!is_finite(total)" if dtype.kind == "f" else "!isfinite(cval)"})
    repair(image, ${filters}, out, height, width, frame.pitch, frame.out_pitch, cval, y, ${x}, ${end});
% endif
</%def>

## Only a GPU gains from aligned accesses. So on a CPU, a crop can start anywhere.
<%def name="load(lanes, pointer, aligned)" buffered="True">\
<%
    piece = min(lanes, 16 // dtype.itemsize)
    if aligned and lanes > 1 and device.kind != "cpu" and width * channels % piece == 0:
        pieces = f"((__global const {cl.vector(cl.scalar(dtype), piece)} *)({pointer}))"
        text = f"({cl.vector(cl.scalar(dtype), lanes)})({', '.join(f'{pieces}[{i}]' for i in range(lanes // piece))})"
    else:
        text = cl.load(lanes, pointer)
%>\
${text if dtype.kind == "f" else f"{cl.vector('widened', lanes)}({text})"}\
</%def>

<%def name="store(value, pointer)" buffered="True">\
<%
    result = type_of_out(dtype, out_dtype)
    piece, whole = min(vec, 16 // result.itemsize), f"{cl.vector('rounded', vec)}({value})"
%>\
% if vec > 1 and device.kind != "cpu" and width * channels % piece == 0:
  % for first in range(0, vec, piece):
((__global ${cl.vector(cl.scalar(result), piece)} *)(${pointer}))[${first // piece}] = ${cl.lanes_from(whole, first, piece, vec)};
  % endfor
% else:
${cl.store_any(result, vec, whole, pointer)};
% endif
</%def>

## Declares `frame`, from the kernel's arguments.
<%def name="frame()" buffered="True">\
    width *= CHANNELS;
% if device.kind == "cpu":
    const frame_t frame = {height, width, pitch ? pitch : width, out_pitch ? out_pitch : width, cval};
% else:
    const frame_t frame = {height, width, width, width, cval};
% endif
</%def>
