## What the kernels of `tuner.reduce` share: the terms, and how they are combined.
<%namespace name="cl" file="shared.mako"/>
<%namespace name="lines" file="lines.mako"/>

## Defines `term` and `terms`, which give one term and a vector of them, and `NEUTRAL`.
<%def name="definitions(aligned)" buffered="True">\
<%
    (result,) = line.outputs
    kind, name = line.types[result], lines.type_of(result)
    limit = name.upper().replace("SHORT", "SHRT")
    if op == "sum":
        neutral = "0"
    elif kind.kind == "f":
        neutral = "INFINITY" if op == "min" else "-INFINITY"
    elif kind.kind == "b":
        neutral = str(int(op == "min"))
    else:
        neutral = f"{limit}_MAX" if op == "min" else "0" if kind.kind == "u" else f"{limit}_MIN"
%>\
${lines.functions(vec)}
typedef ${name} real;
typedef ${lines.type_of(result, vec)} vec_t;
#define NEUTRAL ((real)${neutral})
#define INPUTS ${lines.parameters(line.inputs, "")}
#define ARGUMENTS ${lines.arguments(line.inputs)}

${lines.readers(line.inputs, vec, aligned)}\
real term(INPUTS, long i)
{
${cl.indent(lines.run(1, lambda tap: f"{tap.array}_array[i]"))}\
    return ${result}_new;
}

__attribute__((always_inline))
vec_t terms(INPUTS, long i)
{
${cl.indent(lines.run(vec, lambda tap: f"load_{lines.type_of(tap.array)}({tap.array}_array + i)"))}\
    return ${result}_new;
}
% if op != "sum":
  % for lanes in sorted({1, vec, 16 if device.kind == "cpu" else 1}):
<% own = lines.type_of(result, lanes) %>
${own} ${cl.vector(op + "imum", lanes)}(${own} a, ${own} b)
{
    return a ${"<" if op == "min" else ">"} b${" || a != a" * (kind.kind == "f")} ? a : b;
}
  % endfor
% endif

// Short runs are combined plainly. A sum of floats then adds the runs by Kahan's method, so that
// the error does not grow with the size.
#define RUN 32
% for lanes in sorted({1, vec}):
<% own = lines.type_of(result, lanes) %>
void ${cl.vector("add_run", lanes)}(${own} run, ${own} *total, ${own} *lost)
{
  % if op != "sum":
    *total = ${cl.vector(op + "imum", lanes)}(*total, run);
  % elif kind.kind != "f":
    *total += run;
  % else:
    const ${own} corrected = run - *lost, next = *total + corrected, rest = (next - *total) - corrected;
    // After an infinity the correction is NaN, which must not spread.
    *lost = fabs(rest) < INFINITY ? rest : (${own})0;
    *total = next;
  % endif
}
% endfor
</%def>
