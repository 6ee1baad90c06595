## Spellings that work for vectors and for scalars alike. Each def returns its text.
<%! from tuner.space.c_types import c_number %>

<%def name="scalar(dtype)" buffered="True">${c_number(dtype)}</%def>

<%def name="vector(base, lanes)" buffered="True">${base}${lanes if lanes > 1 else ""}</%def>

<%def name="lane(name, index, lanes)" buffered="True">${name}${f".s{index:x}" if lanes > 1 else ""}</%def>

<%def name="lanes_from(name, first, count, lanes)" buffered="True">\
${name}${"" if count == lanes else ".s" + "".join(f"{first + i:x}" for i in range(count))}\
</%def>

<%def name="plus(base, offset)" buffered="True">${base}${f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else ""}</%def>

<%def name="indent(text, levels=1)" buffered="True">${"".join("    " * levels + line if line.strip() else line for line in text.splitlines(True))}</%def>

## These two need only the alignment of an element.
<%def name="load(lanes, pointer)" buffered="True">${f"vload{lanes}(0, {pointer})" if lanes > 1 else f"*({pointer})"}</%def>

<%def name="store(lanes, value, pointer)" buffered="True">${f"vstore{lanes}({value}, 0, {pointer})" if lanes > 1 else f"*({pointer}) = {value}"}</%def>

## As `store`, to global memory. PoCL's vstore writes narrow integers one by one.
<%def name="store_any(dtype, lanes, value, pointer)" buffered="True">\
% if lanes > 1 and dtype.itemsize < 4 and device.kind == "cpu":
((__global struct __attribute__((packed)) { ${vector(scalar(dtype), lanes)} all; } *)(${pointer}))->all = ${value}\
% else:
${store(lanes, value, pointer)}\
% endif
</%def>

## Declares `real`, `vec_t` and `piece_t`. A piece is up to 16 bytes of a vector: the widest access
## that a GPU has, and the most that a NumPy array is aligned to.
<%def name="types(dtype, lanes)" buffered="True">\
% if dtype.name == "float64":
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
typedef ${scalar(dtype)} real;
typedef ${vector(scalar(dtype), lanes)} vec_t;
typedef ${vector(scalar(dtype), min(lanes, 16 // dtype.itemsize))} piece_t;\
</%def>

## The types of an element, a vector and a piece: `spelt` out, or as `types` declares them.
<%def name="type_names(dtype, lanes, spelt)" buffered="True">\
${" ".join(vector(scalar(dtype), n) for n in (1, lanes, min(lanes, 16 // dtype.itemsize))) if spelt else "real vec_t piece_t"}\
</%def>

## Defines `vec_t name(pointer)`. NVIDIA loads element by element unless it knows the alignment.
<%def name="reader(name, dtype, lanes, aligned=True, spelt=False)" buffered="True">\
<%
    pieces = max(1, lanes * dtype.itemsize // 16)
    element, whole, part_type = type_names(dtype, lanes, spelt).split()
%>\
${whole} ${name}(__global const ${element} *from)
{
% if aligned:
    __global const ${part_type} *pieces = (__global const ${part_type} *)from;
    return (${whole})(${", ".join(f"pieces[{i}]" for i in range(pieces))});
% else:
    return ${load(lanes, "from")};
% endif
}\
</%def>

## Defines `void name(value, pointer)`. Streaming stores spare a CPU from reading the line first.
<%def name="writer(name, dtype, lanes, aligned=True, streaming=False, spelt=False)" buffered="True">\
<%
    piece = min(lanes, 16 // dtype.itemsize)
    element, whole, part_type = type_names(dtype, lanes, spelt).split()
%>\
% if aligned and streaming:
#ifdef __has_builtin
#if __has_builtin(__builtin_nontemporal_store)
#define STREAM(value, to) __builtin_nontemporal_store(value, to)
#endif
#endif
#ifndef STREAM
#define STREAM(value, to) (*(to) = (value))
#endif

% endif
void ${name}(${whole} value, __global ${element} *to)
{
% if aligned:
    __global ${part_type} *pieces = (__global ${part_type} *)to;
  % for i in range(lanes // piece):
<% part = lanes_from("value", i * piece, piece, lanes) %>\
    ${f"STREAM({part}, pieces + {i})" if streaming else f"pieces[{i}] = {part}"};
  % endfor
% else:
    ${store_any(dtype, lanes, "value", "to")};
% endif
}\
</%def>

## Defines `CONVERT(vector, type)`. PoCL's own convert_ functions go lane by lane.
<%def name="converter()" buffered="True">\
#ifdef __clang__
#define CONVERT(value, type) __builtin_convertvector(value, type)
#else
#define CONVERT(value, type) convert_${"##"}type(value)
#endif\
</%def>

## Shares `count` things among all work-items: this one takes `first`, `first + step`, ... up to `end`.
<%def name="share(count, spread)" buffered="True">\
% if spread == "grid":
    const long first = get_global_id(0), step = get_global_size(0), end = ${count};\
% elif spread == "group":
    const long step = get_local_size(0), span = (${count} + get_global_size(0) - 1) / get_global_size(0) * step;
    const long first = get_group_id(0) * span + get_local_id(0), end = min((long)(get_group_id(0) + 1) * span, ${count});\
% else:
    const long span = (${count} + get_global_size(0) - 1) / get_global_size(0);
    const long first = get_global_id(0) * span, step = 1, end = min(first + span, ${count});\
% endif
</%def>
