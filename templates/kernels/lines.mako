## What the kernels from one line share. `line` is a `LineCode` of tuner/frontends/lines/line_code.py.
<%namespace name="cl" file="shared.mako"/>

<%def name="type_of(name, lanes=1)" buffered="True">${cl.vector(cl.scalar(line.types[name]), lanes)}</%def>

## The arrays and the scalars of a kernel or a helper, as parameters and as arguments.
<%def name="parameters(arrays, qualifier='restrict ')" buffered="True">\
${", ".join([
    *(f"__global {'const ' * (name not in line.outputs)}{type_of(name)} *{qualifier}{name}_array" for name in arrays),
    *(f"{c_type}{qualifier if name in line.tables else ' '}{name}_value" for name, c_type in line.uniforms.items()),
])}\
</%def>

<%def name="arguments(arrays)" buffered="True">\
${", ".join([*(f"{name}_array" for name in arrays), *(f"{name}_value" for name in line.uniforms)])}\
</%def>

## Runs the line. `value_of(tap)` gives each value that it reads, and `NAME_index` each coordinate.
## Each result is `NAME_new{suffix}`.
<%def name="run(lanes, value_of, suffix='')" buffered="True">\
% for name in line.outputs:
${type_of(name, lanes)} ${name}_new${suffix};
% endfor
${"cltune_line" if lanes == 1 else "cltune_vector_line"}(${", ".join([
    *map(value_of, line.taps),
    *(f"{name}_value" for name in line.uniforms),
    *(f"{name}_index" for name in line.index),
    *(f"&{name}_new{suffix}" for name in line.outputs),
])});
</%def>

<%def name="signature(name, lanes)" buffered="True">\
__attribute__((always_inline))
void ${name}(${", ".join([
    *(f"{'const ' * (tap.array not in line.outputs)}{type_of(tap.array, lanes)} {tap.name}" for tap in line.taps),
    *(f"{c_type} {name}" for name, c_type in line.uniforms.items()),
    *(f"int {name}" for name in line.index),
    *(f"{type_of(name, lanes)} *cltune_{name}" for name in line.outputs),
])})\
</%def>

## Defines `cltune_line`, and `cltune_vector_line`, which does the same to each lane.
## The coordinate `along` grows by 1 from lane to lane.
<%def name="functions(lanes, along='')" buffered="True">\
<% translated = lanes > 1 and device.kind == "cpu" and line.for_vectors(lanes, along) %>\
% if line.has_doubles:
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
% for name in line.own_names:
#define ${name} user_${name}
% endfor
${line.preamble}\
${signature("cltune_line", 1)}
{
% for name in line.fresh_outputs:
    ${"bool" if line.types[name].kind == "b" else type_of(name)} ${name} = 0;
% endfor
${line.statements}\
% for name in line.outputs:
    *cltune_${name} = ${name}${" != 0" * (line.types[name].kind == "b")};
% endfor
}
% for name in (*line.own_names, *line.macros):
#undef ${name}
% endfor
% if translated:

${cl.converter()}

${translated.helpers}\
${signature("cltune_vector_line", lanes)}
{
  % for name in line.fresh_outputs:
    ${type_of(name, lanes)} ${name} = 0;
  % endfor
${cl.indent(translated.statements)}\
  % for name in line.outputs:
    *cltune_${name} = ${name};
  % endfor
}
% elif lanes > 1:

${signature("cltune_vector_line", lanes)}
{
  % for name in line.outputs:
    ${type_of(name)} cltune_${name}_lanes[${lanes}];
  % endfor
  % for i in range(lanes):
    cltune_line(${", ".join([
        *(cl.lane(tap.name, i, lanes) for tap in line.taps),
        *line.uniforms,
        *(cl.plus(name, i) if name == along else name for name in line.index),
        *(f"cltune_{name}_lanes + {i}" for name in line.outputs),
    ])});
  % endfor
  % for name in line.outputs:
    *cltune_${name} = (${type_of(name, lanes)})(${", ".join(f"cltune_{name}_lanes[{i}]" for i in range(lanes))});
  % endfor
}
% endif
</%def>

## Defines `load_TYPE` for each of these arrays.
<%def name="readers(arrays, lanes, aligned)" buffered="True">\
% for name, dtype in {type_of(name): line.types[name] for name in arrays}.items():
${cl.reader(f"load_{name}", dtype, lanes, aligned, True)}

% endfor
</%def>

## Defines `store_TYPE` for each output.
<%def name="writers(lanes, aligned, streaming)" buffered="True">\
% for name, dtype in {type_of(name): line.types[name] for name in line.outputs}.items():
${cl.writer(f"store_{name}", dtype, lanes, aligned, streaming, True)}

% endfor
</%def>
