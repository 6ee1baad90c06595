<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%
    each = range(accumulators)
    # The work-items that share a sum, and how far apart their ids are.
    ranks, stride = (lanes, 1) if axis else (group // lanes, lanes)
%>\
// Sums each ${"row" if axis else "column"} of a matrix. Neighbouring work-items read neighbouring memory.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   lanes = ${lanes}: those of them that lie side by side in a row
//   accumulators = ${accumulators}: vectors of a row that a work-item reads in one step
// A long sum is cut into parts of `span` terms, which `add_parts` adds.
${sums.types(dtype, vec)}

// Short runs are added plainly, and the runs by Kahan's method: the error does not grow with the size.
#define RUN 32

void add_run(vec_t run, vec_t *total, vec_t *lost)
{
    const vec_t term = run - *lost, next = *total + term, rest = (next - *total) - term;
    // After an infinity the correction is NaN, which must not spread.
    *lost = fabs(rest) < INFINITY ? rest : (vec_t)0;
    *total = next;
}

${sums.second_stage(dtype)}

% if not axis:
${sums.column_reader(dtype, vec, width)}

${sums.column_writer(dtype, "real", vec, width)}

% endif
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void sum_axis(__global const real *restrict a, __global real *whole, __global real *parts,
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
    a += (size_t)min(row, height - 1) * width;

    vec_t total = 0, lost = 0;
    for (int i = first + x * ${vec}; i <= end - ${vec};) {
        const int last = min(end - ${vec}, i + RUN * ${accumulators * step} - 1);
        vec_t ${", ".join(f"run{s} = 0" for s in each)};
  % if accumulators > 1:
        for (; i + ${(accumulators - 1) * step} <= last; i += ${accumulators * step}) {
    % for s in each:
            run${s} += ${sums.load(dtype, vec, cl.plus("a + i", s * step), width % min(vec, 4) == 0)};
    % endfor
        }
  % endif
        for (; i <= last; i += ${step})
            run0 += ${sums.load(dtype, vec, "a + i", width % min(vec, 4) == 0)};
        add_run(${" + ".join(f"run{s}" for s in each)}, &total, &lost);
    }
    real sum = ${sums.lane_sum("total", vec)};
  % if vec > 1:
    for (int i = end - (end - first) % ${vec} + x; i < end; i += ${lanes})
        sum += a[i];
  % endif

${sums.group_sums(["sum"], ranks, stride)}\
    if (rank == 0 && row < height)
        out[(size_t)part * height + row] = sum;
% else:
<% strip, column = lanes * vec * accumulators, lambda s: cl.plus("column", s * lanes * vec) %>\
    const uint across = (width + ${strip - 1}) / ${strip}, block = get_group_id(0), layer = block / across;
    const int column = block % across * ${strip} + x * ${vec};
    const int first = layer / batch * span, end = min(first + span, height);
    const int ${", ".join(f"start{s} = START({column(s)}, width)" for s in each)};
    a += (size_t)(layer % batch) * height * width;

    vec_t ${", ".join(f"total{s} = 0, lost{s} = 0" for s in each)};
    for (int row = first + y; row < end;) {
        const int stop = min(end, row + RUN * ${ranks});
        vec_t ${", ".join(f"run{s} = 0" for s in each)};
        #pragma unroll ${max(8 // accumulators, 2)}
        for (; row < stop; row += ${ranks}) {
  % for s in each:
            run${s} += get_columns(a + (size_t)row * width + start${s}, width);
  % endfor
        }
  % for s in each:
        add_run(run${s}, &total${s}, &lost${s});
  % endfor
    }

${sums.group_sums([f"total{s}" for s in each], ranks, stride)}\
    if (rank == 0) {
  % for s in each:
        put_columns(total${s}, out + (size_t)layer * width, ${column(s)}, start${s}, width);
  % endfor
    }
% endif
}
