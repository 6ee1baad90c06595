<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="lines" file="lines.mako"/>\
<%namespace name="reduce" file="reduce_terms.mako"/>\
<%
    each, kind = range(accumulators), line.total_dtype
    # The work-items that share a sum, and how far apart their ids are.
    ranks, stride = (lanes, 1) if axis else (group // lanes, lanes)
%>\
// Takes the ${op} of each ${"row" if axis else "column"} of a matrix. Neighbouring work-items read neighbouring memory.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   lanes = ${lanes}: those of them that lie side by side in a row
//   accumulators = ${accumulators}: vectors of a row that a work-item reads in one step
// A long sum is cut into parts of `span` terms, which `add_parts` adds.
${reduce.definitions(device.kind != "cpu" and width % line.piece(vec) == 0)}
typedef real stored;

% if line.has_pairs:
__kernel void add_parts(__global const real *parts, __global real *out, long count, int part_count, int across)
{
    for (long i = get_global_id(0); i < count; i += get_global_size(0)) {
        real best = NEUTRAL;
        for (int part = 0; part < part_count; part++)
            best = maximum(best, parts[part * count + i]);
        out[i] = best;
    }
}
% else:
${sums.second_stage(kind, line.combine, "NEUTRAL")}
% endif

% if not axis:
// The last vector of a row moves left until it fits, so that the inner loop needs no checks.
#define START(column, width) max(min(column, (width) - ${vec}), 0)

vec_t get_columns(INPUTS, long i, int width)
{
  % if width < vec:
    return (vec_t)(${", ".join(f"term(ARGUMENTS, i + min({lane}, width - 1))" for lane in range(vec))});
  % else:
    return terms(ARGUMENTS, i);
  % endif
}

${sums.column_writer(kind, "real", vec, width)}

% endif
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void sum_axis(${lines.parameters(line.inputs)},
              __global real *whole, __global real *parts,
              int height, int width, int batch, int span)
{
% if ranks > 1:
    __local ${f"real shared[1]" if axis else f"vec_t shared[{accumulators}]"}[${group}];
% endif
    __global real *restrict out = span < ${"width" if axis else "height"} ? parts : whole;
    const int id = get_local_id(0), x = id % ${lanes}, y = id / ${lanes}, rank = ${"x" if axis else "y"};
% if axis:
<% step = lanes * vec %>\
    const uint down = (height + ${group // lanes - 1}) / ${group // lanes}, block = get_group_id(0);
    const int row = block % down * ${group // lanes} + y, part = block / down;
    const int first = part * span, end = min(first + span, width);
    const long base = (long)min(row, height - 1) * width;

    vec_t total = NEUTRAL, lost = 0;
    for (int i = first + x * ${vec}; i <= end - ${vec};) {
        const int last = min(end - ${vec}, i + RUN * ${accumulators * step} - 1);
        vec_t ${", ".join(f"run{s} = NEUTRAL" for s in each)};
  % if accumulators > 1:
        for (; i + ${(accumulators - 1) * step} <= last; i += ${accumulators * step}) {
    % for s in each:
            ${sums.update(f"run{s}", [f"terms(ARGUMENTS, {cl.plus('base + i', s * step)})"], line.combine, vec)};
    % endfor
        }
  % endif
        for (; i <= last; i += ${step})
            ${sums.update("run0", ["terms(ARGUMENTS, base + i)"], line.combine, vec)};
        ${cl.vector("add_run", vec)}(${sums.combined([f"run{s}" for s in each], line.combine, vec)}, &total, &lost);
    }
    real sum = ${reduce.of_lanes("total", vec)};
  % if vec > 1:
    for (int i = end - (end - first) % ${vec} + x; i < end; i += ${lanes})
        ${sums.update("sum", ["term(ARGUMENTS, base + i)"], line.combine)};
  % endif

${sums.group_sums(["sum"], ranks, stride, line.combine)}\
    if (rank == 0 && row < height)
        out[(size_t)part * height + row] = sum;
% else:
<% strip, column = lanes * vec * accumulators, lambda s: cl.plus("column", s * lanes * vec) %>\
    const uint across = (width + ${strip - 1}) / ${strip}, block = get_group_id(0), layer = block / across;
    const int column = block % across * ${strip} + x * ${vec};
    const int first = layer / batch * span, end = min(first + span, height);
    const int ${", ".join(f"start{s} = START({column(s)}, width)" for s in each)};
    const long base = (long)(layer % batch) * height * width;

    vec_t ${", ".join(f"total{s} = NEUTRAL, lost{s} = 0" for s in each)};
    for (int row = first + y; row < end;) {
        const int stop = min(end, row + RUN * ${ranks});
        vec_t ${", ".join(f"run{s} = NEUTRAL" for s in each)};
        #pragma unroll ${max(8 // accumulators, 2)}
        for (; row < stop; row += ${ranks}) {
  % for s in each:
            ${sums.update(f"run{s}", [f"get_columns(ARGUMENTS, base + (long)row * width + start{s}, width)"], line.combine, vec)};
  % endfor
        }
  % for s in each:
        ${cl.vector("add_run", vec)}(run${s}, &total${s}, &lost${s});
  % endfor
    }

${sums.group_sums([f"total{s}" for s in each], ranks, stride, line.combine, vec)}\
    if (rank == 0) {
  % for s in each:
        put_columns(total${s}, out + (size_t)layer * width, ${column(s)}, start${s}, width);
  % endfor
    }
% endif
}
