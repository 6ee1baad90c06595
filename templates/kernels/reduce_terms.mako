## What the kernels of `tuner.reduce` share: the terms, and how they are combined.
<%namespace name="cl" file="shared.mako"/>
<%namespace name="sums" file="sums.mako"/>
<%namespace name="lines" file="lines.mako"/>

## A vector of pairs has their keys in its low half, and their places in its high half.
<%def name="total_type(lanes)" buffered="True">\
${f"ulong{2 * lanes}" if line.has_pairs else cl.vector(cl.scalar(line.total_dtype), lanes)}\
</%def>

<%def name="of_lanes(name, lanes)" buffered="True">\
% if line.has_pairs and lanes > 1:
${sums.combined([f"(real)({name}.lo.s{lane}, {name}.hi.s{lane})" for lane in range(lanes)], "max")}\
% else:
${sums.lane_sum(name, lanes, line.combine)}\
% endif
</%def>

## Defines `ranked` or `ranked4` and so on. The larger of two ranks is that of the term that NumPy picks:
## a NaN, or else the extreme, and of equal terms the first.
<%def name="ranker(lanes)" buffered="True">\
<%
    term = line.types[line.outputs[0]]
    word, width = ("ulong", 64) if line.has_pairs else ("uint", 32)
    words, wide = cl.vector(word, lanes), cl.vector("ulong", lanes)
    sign, flip = f"(({word})1 << {width - 1})", "~" if op == "argmin" else ""
    infinity = "0x7ff0000000000000ul" if line.has_pairs else "0x7f800000u"

    def converted(value, c_type):
        return f"CONVERT({value}, {c_type})" if lanes > 1 else f"({c_type})({value})"
%>\
${total_type(lanes)} ${cl.vector("ranked", lanes)}(${lines.type_of(line.outputs[0], lanes)} term, long i)
{
% if term.kind == "f":
    const ${words} bits = as_${words}(term), size = bits & ~${sign};
    // 0 and -0 are equal.
    const ${words} order = bits == size ? ${sign} + size : ${sign} - size;
    const ${words} key = size > ${infinity} ? ~(${words})0 : ${flip}order;
% else:
    const ${words} key = ${flip}(${converted("term", words)}${f" ^ {sign}" if term.kind == "i" else ""});
% endif
    const ${wide} place = (ulong)~(uint)i - (${wide})(${", ".join(map(str, range(lanes)))});
% if line.has_pairs:
    return (${total_type(lanes)})(key, place);
% else:
    return ${converted("key", wide)} << 32 | place;
% endif
}
</%def>

## Declares each coordinate of the term `i`. The last of `order` changes fastest.
<%def name="coordinates(order)" buffered="True">\
<% rest = "ulong" if line.addressing.is_huge else "uint" %>\
    ${rest} rest = i;
% for name in reversed(order):
    const int ${name}_index = rest % (uint)${name}_size_value;
    rest /= (uint)${name}_size_value;
% endfor
</%def>

## Defines `term` and `terms`, which give one term and a vector of them, and `NEUTRAL`.
## An input that repeats has one row of `length` terms.
<%def name="definitions(aligned, length=0)" buffered="True">\
<%
    (result,) = line.outputs
    kind, name, combine = line.total_dtype, total_type(1), line.combine
    limit = name.upper().replace("SHORT", "SHRT")
    if combine == "sum" or combine != op:
        neutral = "0"
    elif kind.kind == "f":
        neutral = "INFINITY" if op == "min" else "-INFINITY"
    elif kind.kind == "b":
        neutral = str(int(op == "min"))
    else:
        neutral = f"{limit}_MAX" if op == "min" else "0" if kind.kind == "u" else f"{limit}_MIN"

    # The axes in `gathered` are reduced, and follow each other from the place of the first.
    gathered = [x for axis, x in enumerate(line.index) if context.get("gathered", 0) & 2**axis]
    order = [x for x in line.index if x not in gathered]
    if gathered:
        start = line.index.index(gathered[0])
        order[start:start] = gathered
    along = order[-1] if order else ""

    def value(tap, lanes):
        array = f"{tap.array}_array"
        if context.get(f"{tap.array}_repeats", 0):
            values = (f"{array}[((uint)((ulong)i % {length}) + {lane % length}) % {length}]" for lane in range(lanes))
            return f"({lines.type_of(tap.array, lanes)})({', '.join(values)})"
        return f"load_{lines.type_of(tap.array)}({array} + i)" if lanes > 1 else f"{array}[i]"

    def returned(lanes):
        return f"{result}_new" if combine == op else f"{cl.vector('ranked', lanes)}({result}_new, i)"
%>\
${lines.functions(vec, along)}
typedef ${name} real;
typedef ${total_type(vec)} vec_t;
#define NEUTRAL ((${"ulong" if line.has_pairs else "real"})${neutral})
#define INPUTS ${lines.parameters(line.inputs, "")}
#define ARGUMENTS ${lines.arguments(line.inputs)}

% if combine != op:
${cl.converter()}

  % for lanes in sorted({1, vec}):
${ranker(lanes)}
  % endfor
% endif
${lines.readers(line.inputs, vec, aligned)}\
real term(INPUTS, long i)
{
% if order:
${coordinates(order)}\
% endif
${cl.indent(lines.run(1, lambda tap: value(tap, 1)))}\
    return ${returned(1)};
}

__attribute__((always_inline))
vec_t terms(INPUTS, long i)
{
% if order:
${coordinates(order)}\
% endif
% if order and vec > 1:
    if (${along}_index + ${vec} > ${along}_size_value) {
        real lanes[${vec}];
        #pragma unroll 1
        for (int lane = 0; lane < ${vec}; lane++)
            lanes[lane] = term(ARGUMENTS, i + lane);
        return ${cl.load(vec, "lanes")};
    }
% endif
${cl.indent(lines.run(vec, lambda tap: value(tap, vec)))}\
    return ${returned(vec)};
}
% if line.has_pairs:
  % for lanes in sorted({1, vec}):
<% own = total_type(lanes) %>
${own} ${cl.vector("maximum", lanes)}(${own} a, ${own} b)
{
    const ${cl.vector("long", lanes)} wins = (a.lo > b.lo) | ((a.lo == b.lo) & (a.hi > b.hi));
    return (${own})(wins ? a.lo : b.lo, wins ? a.hi : b.hi);
}
  % endfor
% elif combine != "sum":
  % for lanes in sorted({1, vec, 16 if device.kind == "cpu" else 1}):
<% own = total_type(lanes) %>
${own} ${cl.vector(combine + "imum", lanes)}(${own} a, ${own} b)
{
    return a ${"<" if combine == "min" else ">"} b${" || a != a" * (kind.kind == "f")} ? a : b;
}
  % endfor
% endif

// Short runs are combined plainly. A sum of floats then adds the runs by Kahan's method, so that
// the error does not grow with the size.
#define RUN 32
% for lanes in sorted({1, vec}):
<% own = total_type(lanes) %>
void ${cl.vector("add_run", lanes)}(${own} run, ${own} *total, ${own} *lost)
{
  % if combine != "sum":
    *total = ${cl.vector(combine + "imum", lanes)}(*total, run);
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
