## The call: send, launch and fetch, for the whole problem or chunk by chunk.
<%
    parameters = ", ".join(f"{'' if b.is_output else 'const '}{c.type_of(b.dtype)} *{b.name}_array" for b in shared)
    arguments = ", ".join(f"{b.name}_array" for b in shared)

    def row_bytes(buffer):
        return buffer.nbytes // buffer.shape[0]
%>\

static inline int ${p}_overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes)
{
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}
% if overlap:

/* A chunk reads `rows` from `first` on. Its outputs hold for `kept` rows, after `skipped` of halo. */
static const struct {
    size_t first, rows, skipped, kept;
    cl_int (*launch)(${p}_state *, ${p}_lane *);
} ${p}_chunks[] = {
  % for chunk in overlap.chunks:
    {${chunk.rows.start}, ${len(chunk.rows)}, ${chunk.kept.start - chunk.rows.start}, ${len(chunk.kept)}, ${p}_launch_${[*map(id, parts)].index(id(chunk.plan))}},
  % endfor
};
% endif
<%
    chunk = f"{p}_chunks[number]"

    def where(b, first):
        if b in merged:
            return f"(char *)state->{b.name}_parts + (size_t)number * {b.nbytes}"
        return f"(char *){b.name}_array + {first} * {row_bytes(b)}" if b.name in cut else f"(void *){b.name}_array"

    def may_wrap(b):
        # Two buffers over the same host memory are undefined.
        if overlap and (overlap.has_halo or b.name not in cut):
            return "0"
        earlier = [o for o in shared[: shared.index(b)] if o.role == b.role == "in"]
        return " && ".join(f"!{p}_overlap({b.name}_array, {b.nbytes}, {o.name}_array, {o.nbytes})" for o in earlier) or "1"
%>\

static inline cl_int ${p}_begin(${p}_state *state, int number, ${parameters})
{
    ${p}_lane *lane = &state->lanes[number % ${lanes}];
% for b in merged:
    (void)${b.name}_array;
% endfor
% for b in shared:
    ${TRY}(${p}_send_${plan.memory(b)}(state->context, lane->queue, &lane->buffers[${place[b.name]}],
            ${where(b, f"{chunk}.first")}, ${f"{chunk}.rows * {row_bytes(b)}" if b.name in cut else b.nbytes}, ${int(b.is_input)}, ${may_wrap(b)}));
% endfor
    return ${f"{chunk}.launch" if overlap else f"{p}_launch_0"}(state, lane);
}

/* Leaves the lane idle, also after an earlier `error`, which it passes on. */
static inline cl_int ${p}_end(${p}_state *state, int number, cl_int error${"".join(f", {c.type_of(b.dtype)} *{b.name}_array" for b in shared if b.is_output and b not in merged)})
{
    ${p}_lane *lane = &state->lanes[number % ${lanes}];
% for b in (b for b in shared if b.is_output):
    if (error == CL_SUCCESS)
        error = ${p}_fetch_${plan.memory(b)}(lane->queue, &lane->buffers[${place[b.name]}], ${where(b, f"({chunk}.first + {chunk}.skipped)")},
                ${f"{chunk}.skipped * {row_bytes(b)}, {chunk}.kept * {row_bytes(b)}" if b.name in cut else f"0, {b.nbytes}"});
% endfor
    const cl_int finished = clFinish(lane->queue);
    for (int i = 0; i < ${len(capacities)}; i++) {
        if (lane->buffers[i].wrapped)
            clReleaseMemObject(lane->buffers[i].wrapped);
        lane->buffers[i].wrapped = NULL;
    }
    return error == CL_SUCCESS ? finished : error;
}
<% outputs = "".join(f", {b.name}_array" for b in shared if b.is_output and b not in merged) %>\

/* Returns when the outputs are complete. */
static inline cl_int ${p}_run(${p}_state *state, ${parameters}${"".join(f", {c.parameter(f'{name}_value', x.dtype)}" for name, x in plan.scalars.items())})
{
<% structs = [name for name, x in plan.scalars.items() if not c.value_type(x.dtype)] %>\
    if (!state || !state->program || ${" || ".join([*(f"!{b.name}_array" for b in shared), *(f"!{name}_value" for name in structs)])})
        return CL_INVALID_VALUE;
% for name in plan.scalars:
  % if name in structs:
    memcpy(state->${name}_value, ${name}_value, sizeof state->${name}_value);
  % else:
    state->${name}_value = ${name}_value;
  % endif
% endfor
% for number, b in enumerate(shared):
  % for other in (o for o in shared[:number] if b.is_output or o.is_output):
    if (${p}_overlap(${b.name}_array, ${b.nbytes}, ${other.name}_array, ${other.nbytes}))
        return CL_MEM_COPY_OVERLAP;
  % endfor
% endfor
% if not overlap:
    return ${p}_end(state, 0, ${p}_begin(state, 0, ${arguments})${outputs});
% else:
<% count = len(overlap.chunks) %>\
    cl_int errors[${count}];
#ifdef _OPENMP
    int lane;  /* MSVC's C compiler wants it declared here. */
    #pragma omp parallel for num_threads(${lanes})
    for (lane = 0; lane < ${lanes}; lane++)
        for (int number = lane; number < ${count}; number += ${lanes})
            errors[number] = ${p}_end(state, number, ${p}_begin(state, number, ${arguments})${outputs});
#else
    /* A chunk is fetched only when its lane is needed again, so the others stay busy. */
    for (int number = 0; number < ${count} + ${lanes}; number++) {
        if (number >= ${lanes})
            errors[number - ${lanes}] = ${p}_end(state, number - ${lanes}, errors[number - ${lanes}]${outputs});
        if (number < ${count})
            errors[number] = ${p}_begin(state, number, ${arguments});
    }
#endif
    for (int number = 0; number < ${count}; number++)
        ${TRY}(errors[number]);
  % for b in merged:
<% number_t, values = c.number_type(b.dtype), c.number_count(b) %>\
    for (size_t i = 0; i < ${values}; i++) {
        ${number_t} all = state->${b.name}_parts[i];
        for (size_t number = 1; number < ${count}; number++) {
            const ${number_t} part = state->${b.name}_parts[number * ${values} + i];
    % if overlap.combine == "sum":
            all += part;
    % else:
            all = part ${"<" if overlap.combine == "min" else ">"} all${" || part != part" if "float" in number_t or "double" in number_t else ""} ? part : all;
    % endif
        }
        ((${number_t} *)${b.name}_array)[i] = all;
    }
  % endfor
    return CL_SUCCESS;
% endif
}
