## Spellings that work for vectors and for scalars alike. Each def returns its text.

<%def name="scalar(dtype)" buffered="True">${{"float32": "float", "float64": "double", "uint8": "uchar"}[dtype.name]}</%def>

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

## Defines `vec_t name(pointer)`. NVIDIA loads element by element unless it knows the alignment.
<%def name="reader(name, dtype, lanes, aligned=True)" buffered="True">\
<% pieces = max(1, lanes * dtype.itemsize // 16) %>\
vec_t ${name}(__global const real *from)
{
% if aligned:
    __global const piece_t *pieces = (__global const piece_t *)from;
    return (vec_t)(${", ".join(f"pieces[{i}]" for i in range(pieces))});
% else:
    return ${load(lanes, "from")};
% endif
}\
</%def>

## Defines `void name(value, pointer)`. Streaming stores spare a CPU from reading the line first.
<%def name="writer(name, dtype, lanes, aligned=True, streaming=False)" buffered="True">\
<% piece = min(lanes, 16 // dtype.itemsize) %>\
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
void ${name}(vec_t value, __global real *to)
{
% if aligned:
    __global piece_t *pieces = (__global piece_t *)to;
  % for i in range(lanes // piece):
<% part = lanes_from("value", i * piece, piece, lanes) %>\
    ${f"STREAM({part}, pieces + {i})" if streaming else f"pieces[{i}] = {part}"};
  % endfor
% else:
    ${store(lanes, "value", "to")};
% endif
}\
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
