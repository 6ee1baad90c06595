<%namespace name="cl" file="shared.mako"/>\
<%namespace name="sums" file="sums.mako"/>\
<%namespace name="reduce" file="reduce_terms.mako"/>\
<%
    length = next(count for count in range(1, short + 1) if width == count)

    def column(number):
        places = [divmod(row * length + number, vec) for row in range(vec)]
        return f"(vec_t)({', '.join(cl.lane(f'part{part}', lane, vec) for part, lane in places)})"
%>\
// Takes the ${op} of each row of ${length} terms, such as the channels of a pixel.
//   vec = ${vec}: rows that are loaded as whole vectors, and then sorted into columns
//   group = ${group}: work-items in a group
${reduce.definitions(True, length)}
__kernel __attribute__((reqd_work_group_size(${group}, 1, 1)))
void sum_short_rows(INPUTS, __global real *restrict out, int height)
{
${cl.share(f"(long)(height / {vec})", "contiguous" if device.kind == "cpu" else "grid")}
    for (long row = first * ${vec}; row < end * ${vec}; row += step * ${vec}) {
% for part in range(length):
        const vec_t part${part} = terms(ARGUMENTS, ${cl.plus(f"row * {length}", part * vec)});
% endfor
% for number in range(length):
        const vec_t column${number} = ${column(number)};
% endfor
        const vec_t total = ${sums.combined([f"column{number}" for number in range(length)], line.combine, vec)};
% if device.kind == "cpu":
        ${cl.store_any(line.total_dtype, vec, "total", "out + row")};
% else:
        ${sums.store(line.total_dtype, vec, "total", "out + row", True)};
% endif
    }
% if vec > 1:
    if (get_global_id(0) == 0)
        for (long row = height / ${vec} * ${vec}; row < height; row++)
            out[row] = ${sums.combined([f"term(ARGUMENTS, {cl.plus(f'row * {length}', number)})" for number in range(length)], line.combine)};
% endif
}
