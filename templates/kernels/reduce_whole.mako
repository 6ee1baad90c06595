<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="lines" file="lines.mako"/>\
<%namespace name="reduce" file="reduce_terms.mako"/>\
<%
    kind = line.total_dtype
    words = max(kind.itemsize // 4, 1)
    bits = cl.vector("uint", words)
    to_bits, from_bits = (f"as_{bits}", f"as_{reduce.total_type(1)}") if kind.itemsize >= 4 else ("(uint)", "(real)")
%>\
// Takes the ${op} of all terms: each group leaves a part, and a second stage combines the parts.
//   vec = ${vec}: elements in a vector
//   group = ${group}: work-items in a group
//   accumulators = ${accumulators}: independent sums in a work-item
//   spread = ${spread}: a work-item's vectors are contiguous, or lie a group or the grid apart
//   tree = ${tree}: a group adds its sums as a tree, and not one after another
//   second_stage = ${second_stage}: a launch of one group or one work-item, or the group that ends last
${reduce.definitions(True)}
#define GROUP ${group}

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
        shared[id] = own = ${sums.combined(["own", *(f"shared[id + {way * left}]" for way in (1, 2, 3))], line.combine)};
    barrier(CLK_LOCAL_MEM_FENCE);
  % endwhile
    if (id == 0)
        for (int other = 1; other < ${left}; other++)
            ${sums.update("own", ["shared[other]"], line.combine)};
% endif
    return own;
}
##
## The body of a function that sums `at(i)` from `first` to `end`.
<%def name="own_sum(lanes, count, at)">\
<% value = "vec_t" if lanes > 1 else "real" %>\
    ${value} total = NEUTRAL, lost = 0;
    for (long i = first; i < end;) {
        const long stop = min(end, i + RUN * ${count} * step);
        ${value} ${", ".join(f"sum{s} = NEUTRAL" for s in range(count))};
  % if count > 1:
        for (; i + ${count - 1} * step < stop; i += ${count} * step) {
    % for s in range(count):
            ${sums.update(f"sum{s}", [at(f"(i + {s} * step)" if s else "i")], line.combine, lanes)};
    % endfor
        }
  % endif
        for (; i < stop; i += step)
            ${sums.update("sum0", [at("i")], line.combine, lanes)};
        ${cl.vector("add_run", lanes)}(${sums.combined([f"sum{s}" for s in range(count)], line.combine, lanes)}, &total, &lost);
    }
    return ${reduce.of_lanes("total", lanes)};\
</%def>

real sum_of_share(INPUTS, long vectors)
{
${cl.share("vectors", spread)}
${own_sum(vec, accumulators, lambda i: f"terms(ARGUMENTS, {i} * {vec})")}
}

% if second_stage == "last_group":
// The board is a ticket counter and the groups' parts. It is zero before and after a run.
// Only atomics touch it, since nothing else is sure to pass between groups.
typedef volatile __global uint *parts_t;

real part(parts_t board, long i)
{
    return ${from_bits}((${bits})(${", ".join(f"atomic_xchg(board + {1 + w} + 2 * i, 0)" for w in range(words))}));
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
void sum_array(${lines.parameters(line.inputs)},
               ${"volatile __global uint *" if second_stage == "last_group" else "__global real *"}parts,
               __global real *out, long count)
{
    __local real shared[GROUP];
    real own = sum_of_share(ARGUMENTS, count / ${vec});
% if vec > 1:
    if (get_global_id(0) == 0)
        for (long i = count / ${vec} * ${vec}; i < count; i++)
            ${sums.update("own", ["term(ARGUMENTS, i)"], line.combine)};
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
        const ${bits} bits = ${to_bits}(own);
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
