<%namespace name="cl" file="shared.mako"/>\
<%!
    def pairwise(terms):
        half = len(terms) // 2
        return f"({pairwise(terms[:half])} + {pairwise(terms[half:])})" if half else terms[0]
%>\
<%
    words = dtype.itemsize // 4
    bits = cl.vector("uint", words)
%>\
// Sums an array: each group leaves a part, and a second stage sums the parts.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   accumulators = ${accumulators}: independent sums in a work-item
//   spread = ${spread}: a work-item's vectors are contiguous, or lie a group or the grid apart
//   tree = ${tree}: a group adds its sums as a tree, and not one after another
//   second_stage = ${second_stage}: a launch of one group or one work-item, or the group that ends last
${cl.types(dtype, vec)}

#define GROUP ${group}
// Short runs are added plainly, and the runs by Kahan's method: the error does not grow with the size.
#define RUN 32

${cl.reader("get", dtype, vec)}

// The result is work-item 0's.
real group_sum(real own, __local real *shared)
{
% if group > 1:
    const int id = get_local_id(0);
    shared[id] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
<% left = group %>\
  % while tree and left > 4:
<% left //= 4 %>\
    if (id < ${left})
        shared[id] = own = (own + shared[id + ${left}]) + (shared[id + ${2 * left}] + shared[id + ${3 * left}]);
    barrier(CLK_LOCAL_MEM_FENCE);
  % endwhile
    if (id == 0)
        for (int other = 1; other < ${left}; other++)
            own += shared[other];
% endif
    return own;
}
##
## The body of a function that sums `at(i)` from `first` to `end`.
<%def name="own_sum(lanes, sums, at)">\
<% value = "vec_t" if lanes > 1 else "real" %>\
    ${value} total = 0, lost = 0;
    for (long i = first; i < end;) {
        const long stop = min(end, i + RUN * ${sums} * step);
        ${value} ${", ".join(f"sum{s} = 0" for s in range(sums))};
  % if sums > 1:
        for (; i + ${sums - 1} * step < stop; i += ${sums} * step) {
    % for s in range(sums):
            sum${s} += ${at(f"(i + {s} * step)" if s else "i")};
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
    return ${pairwise([cl.lane("total", i, lanes) for i in range(lanes)])};\
</%def>

real sum_of_share(__global const real *values, long vectors)
{
${cl.share("vectors", spread)}
${own_sum(vec, accumulators, lambda i: f"get(values + {i} * {vec})")}
}

% if second_stage == "last_group":
// The board is a ticket counter and the groups' parts. It is zero before and after a run.
// Only atomics touch it, since nothing else is sure to pass between groups.
typedef volatile __global uint *parts_t;

real part(parts_t board, long i)
{
    return as_${cl.scalar(dtype)}((${bits})(${", ".join(f"atomic_xchg(board + {1 + w} + 2 * i, 0)" for w in range(words))}));
}
% else:
typedef __global real *parts_t;

real part(parts_t parts, long i)
{
    return parts[i];
}
% endif

real sum_of_parts(parts_t parts, long end)
{
    const long first = get_local_id(0), step = get_local_size(0);
${own_sum(1, 4, lambda i: f"part(parts, {i})")}
}

__kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void sum_array(__global const real *restrict values, ${"volatile __global uint *" if second_stage == "last_group" else "__global real *"}parts,
               __global real *out, long count)
{
    __local real shared[GROUP];
    real own = sum_of_share(values, count / ${vec});
% if vec > 1:
    if (get_global_id(0) == 0)
        for (long i = count / ${vec} * ${vec}; i < count; i++)
            own += values[i];
% endif
    own = group_sum(own, shared);
% if second_stage != "last_group":
    if (get_local_id(0) == 0)
        parts[get_group_id(0)] = own;
}

<% items = "GROUP" if second_stage == "tree" else 1 %>\
__kernel __attribute__((reqd_work_group_size(${items}, 1, 1)))
void sum_parts(__global real *parts, __global real *out, long count)
{
  % if second_stage == "tree":
    __local real shared[GROUP];
    const real total = group_sum(sum_of_parts(parts, count), shared);
    if (get_local_id(0) == 0)
        *out = total;
  % else:
    *out = sum_of_parts(parts, count);
  % endif
}
% else:

    __local int is_last;
    if (get_local_id(0) == 0) {
        const ${bits} bits = as_${bits}(own);
        const uint zero = ${" | ".join(f"atomic_xchg(parts + {1 + w} + 2 * get_group_id(0), {cl.lane('bits', w, words)})" for w in range(words))};
        // The ticket depends on what the exchange gave, so it cannot overtake the part.
        mem_fence(CLK_GLOBAL_MEM_FENCE);
        is_last = atomic_add(parts, 1 + zero) == get_num_groups(0) - 1;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (is_last) {
        own = group_sum(sum_of_parts(parts, get_num_groups(0)), shared);
        if (get_local_id(0) == 0) {
            *out = own;
            atomic_xchg(parts, 0);
        }
    }
}
% endif
