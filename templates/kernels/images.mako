## What `convolution` and `separable` share. A row has `width` elements, as if it were grey.
<%namespace name="cl" file="shared.mako"/>
<%namespace name="edges" file="borders.mako"/>
<%!
    import numpy as np

    from tuner.search_spaces._images import computed_in, type_of_out
    from tuner.space.built_in_geometry import BORDERS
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
