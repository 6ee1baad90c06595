<%namespace name="cl" file="shared.mako"/>\
<%!
    def pairwise(terms):
        half = len(terms) // 2
        return f"({pairwise(terms[:half])} + {pairwise(terms[half:])})" if half else terms[0]
%>\
// Sums an array: each group leaves a part, and a second launch sums the parts.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   accumulators = ${accumulators}: independent sums in a work-item
//   strided = ${strided}: a work-item's vectors lie a grid apart, so that neighbours coalesce
//   tree = ${tree}: a group adds its sums as a tree, and not one after another
//   second_group = ${second_group}: work-items of the second launch
${cl.types(dtype, vec)}

// Short runs are added plainly, and the runs by Kahan's method: the error does not grow with the size.
#define RUN 32

${cl.reader("get", dtype, vec)}
##
<%def name="summation(name, items, lanes, sums, apart, as_tree)">\
<%
    value = "vec_t" if lanes > 1 else "real"
    def at(index):
        return f"get(values + ({index}) * {lanes})" if lanes > 1 else f"values[{index}]"
%>
__kernel __attribute__((reqd_work_group_size(${items}, 1, 1)))
void ${name}(__global const real *restrict values, __global real *restrict parts, long count)
{
    const long vectors = count / ${lanes};
${cl.share("vectors", apart)}
    ${value} total = 0, lost = 0;
    for (long i = first; i < end;) {
        const long stop = min(end, i + RUN * ${sums} * step);
        ${value} ${", ".join(f"sum{s} = 0" for s in range(sums))};
  % if sums > 1:
        for (; i + ${sums - 1} * step < stop; i += ${sums} * step) {
    % for s in range(sums):
            sum${s} += ${at(f"i + {s} * step" if s else "i")};
    % endfor
        }
  % endif
        for (; i < stop; i += step)
            sum0 += ${at("i")};
        const ${value} run = ${pairwise([f"sum{s}" for s in range(sums)])} - lost, next = total + run;
        lost = (next - total) - run;
        // After an infinity the correction is NaN, which must not spread.
        lost = fabs(lost) < INFINITY ? lost : (${value})0;
        total = next;
    }
    real own = ${pairwise([cl.lane("total", i, lanes) for i in range(lanes)])};
  % if lanes > 1:
    if (get_global_id(0) == 0)
        for (long i = vectors * ${lanes}; i < count; i++)
            own += values[i];
  % endif

  % if items == 1:
    parts[get_group_id(0)] = own;
  % else:
    __local real shared[${items}];
    const int id = get_local_id(0);
    shared[id] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    % if as_tree:
    for (int reach = ${items // 2}; reach > 0; reach /= 2) {
        if (id < reach)
            shared[id] += shared[id + reach];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (id == 0)
        parts[get_group_id(0)] = shared[0];
    % else:
    if (id == 0) {
        for (int other = 1; other < ${items}; other++)
            own += shared[other];
        parts[get_group_id(0)] = own;
    }
    % endif
  % endif
}
</%def>\
${summation("sum_array", group, vec, accumulators, strided, tree)}\
${summation("sum_parts", second_group, 1, 4, True, True)}\
