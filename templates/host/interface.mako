## The functions that a program calls, and the comment that shows how.
<%!
    import textwrap

    from tuner.codegen import c_text as c

    def arrays(section):
        return section.traced.space.host_buffers

    def scalars_of(space, optional):
        return {name: x.value for name, x in space.scalars.items() if bool(x.optional) == optional}

    def stated(section):
        """The dimensions that `create` takes."""
        sizes = section.sizes
        return [*section.traced.space.dims] if sizes.can_resize else [*sizes.example.dims]

    def resizers(section):
        """Each function that changes the size, with the dimensions that it takes."""
        functions = {}
        if section.sizes.can_resize:
            functions["resize"] = stated(section)
        if section.sizes.variable_options:
            functions["resize_all"] = [*stated(section), *section.sizes.variable_options]
        return functions

    def reset(section):
        """What `create` and `resize` do with the dimensions that only `resize_all` takes."""
        values = section.sizes.example.values
        return "like create, it sets " + ", ".join(f"{name}={values[name]}" for name in section.sizes.variable_options)

    def parameters(names):
        return "".join(f", long long {name}_size" for name in names)

    def whole_size(section, given):
        fixed = section.sizes.example.values
        return ", ".join(f"{name}_size" if name in given else str(fixed[name]) for name in section.sizes.values)

    def shape(section, buffer):
        if not section.sizes.can_resize:
            return section.traced.space.buffer_plan(buffer, section.sizes.example.context).shape
        return ["..."] if callable(buffer.shape) else buffer.shape
%>
<%def name="usage(section)">\
<%
    p, space, sizes = section.prefix, section.traced.space, section.sizes
    dims = "".join(f", {name if sizes.can_resize else sizes.example.dims[name]}" for name in stated(section))
    given = ", ".join([*(b.name for b in arrays(section)), *scalars_of(space, False)])
%>\
% for line in section.summary:
  % for part in textwrap.wrap(c.comment(line), 110, break_long_words=False, break_on_hyphens=False):
 * ${part}
  % endfor
% endfor
 *
 *     ${p}_state state;
 *     ${p}_create(&state, context, device${dims});
 *     ${p}_run(&state, ${given});    from host to host, as often as you like
 *     ${p}_enqueue(&state, queue, ${given}, wait_count, wait_list, &event);    on cl_mem objects
 *     ${p}_alloc(&state, bytes);  ${p}_free(&state, array);    host memory that `run` moves fastest
% if sizes.can_resize:
 *     ${p}_resize(&state${dims});${f"    {reset(section)}" if sizes.variable_options else ""}
% endif
% if sizes.variable_options:
 *     ${p}_resize_all(&state${dims}, ${", ".join(sizes.variable_options)});
% endif
% if not section.tables.has_one_result:
 *     ${p}_prepare(&state, CLTUNE_RUN, &choice);    builds now, and tells what was picked
% endif
 *     ${p}_build_log(&state);
 *     ${p}_release(&state);
 *
% for b in arrays(section):
 * ${b.name}: ${b.role}, ${c.comment(c.layout(section.traced.dtypes[b.name]) + "".join(f"[{n}]" for n in shape(section, b)))}
  % if sizes.can_resize and isinstance(b.extended_shape, str) and space.extending(b):
 *     With ${" or ".join(space.extending(b))}: ${c.comment(b.extended_shape)}
  % endif
% endfor
% for name, value in space.scalar_defaults.items():
 * ${"state." if name in scalars_of(space, True) else ""}${name}: ${c.comment(f"{c.layout(value.dtype)}, tuned at {value!s}")}
% endfor
</%def>

<%def name="functions(section)">\
<%
    p, P, own = section.prefix, section.prefix.upper(), f"{section.prefix}_cltune"
    traced, space, sizes = section.traced, section.traced.space, section.sizes
    dims, shared = stated(section), arrays(section)
    scalars = "".join(f", {c.parameter(f'{name}_value', x.dtype)}" for name, x in scalars_of(space, False).items())
    pointers = ", ".join(f"{'const ' if b.role == 'in' else ''}{c.type_of(traced.dtypes[b.name])} *{b.name}_array" for b in shared)
    in_order = lambda form: ", ".join("NULL" if b.role == "scratch" else form.format(b.name) for b in traced.buffers.values())
%>\
% if not sizes.can_resize:
/* The one size that this header is valid for. */
  % for name, length in sizes.example.dims.items():
#define ${P}_SIZE_${name} ${length}
  % endfor

% endif
typedef struct {
    cltune_state *own;
% for name, value in scalars_of(space, True).items():
    ${c.variable(name, value.dtype)}; /* `create` sets its default. You may change it between calls. */
% endfor
} ${p}_state;

/* Safe after a failed create, and more than once. It does not wait for what was enqueued. */
static inline cl_int ${p}_release(${p}_state *state)
{
    return state ? cltune_release(&state->own) : CL_INVALID_VALUE;
}

/* If `context` is NULL, the state makes its own.${"" if sizes.can_resize else " Any other size gives CL_INVALID_VALUE."} */
static inline cl_int ${p}_create(${p}_state *state, cl_context context, cl_device_id device${parameters(dims)})
{
    if (!state)
        return CL_INVALID_VALUE;
    state->own = NULL;
% for name, value in scalars_of(space, True).items():
    ${c.constant(f"{name}_default", value)};
    memcpy(&state->${name}, &${name}_default, sizeof state->${name});
% endfor
% if dims and not sizes.can_resize:
    if (${" || ".join(f"{name}_size != {P}_SIZE_{name}" for name in dims)})
        return CL_INVALID_VALUE;
% endif
    const long long size[] = {${whole_size(section, dims) or 0}};
    cl_int error = cltune_create(&state->own, &${own}_space, context, device);
    if (error == CL_SUCCESS)
        error = cltune_open_lookup(state->own, &${own}_stored, size);
    if (error != CL_SUCCESS)
        ${p}_release(state);
    return error;
}
% for name, names in resizers(section).items():

/* Gives CL_INVALID_VALUE or CL_INVALID_BUFFER_SIZE for a size that cannot run, and keeps the old one. */
static inline cl_int ${p}_${name}(${p}_state *state${parameters(names)})
{
    const long long size[] = {${whole_size(section, names)}};
    return cltune_resize(state ? state->own : NULL, size);
}
% endfor
% if not section.tables.has_one_result:

/* Does now what the first call at a size would do. `call` is CLTUNE_RUN or CLTUNE_ENQUEUE. `choice` may be NULL. */
static inline cl_int ${p}_prepare(${p}_state *state, int call, cltune_choice *choice)
{
    return cltune_tell_choice(state ? state->own : NULL, call, choice);
}
% endif

/* The configs that failed so far, with the compiler's messages. Empty if none did. */
static inline const char *${p}_build_log(const ${p}_state *state)
{
    return state && state->own && state->own->log ? state->own->log : "";
}

/* Host memory that `run` moves fastest on this device, or NULL. It lives until `free` or `release`. */
static inline void *${p}_alloc(${p}_state *state, size_t bytes)
{
    cltune_state *own = state ? state->own : NULL;
    return own ? cltune_alloc(&own->blocks, own->context, own->device, own->is_discrete, bytes) : NULL;
}

/* Takes NULL too. Any pointer that is not from this state's `alloc` gives CL_INVALID_HOST_PTR. */
static inline cl_int ${p}_free(${p}_state *state, void *array)
{
    return state && state->own ? cltune_free(&state->own->blocks, array) : CL_INVALID_VALUE;
}

/* Returns when the outputs are complete. */
static inline cl_int ${p}_run(${p}_state *state, ${pointers}${scalars})
{
    void *const arrays[] = {${in_order("(void *){}_array")}};
${gathered(own, space)}\
    return cltune_run(state ? state->own : NULL, arrays, ${"&scalars" if space.scalars else "NULL"});
}

/* Does not wait. The queue and the buffers must belong to the state's context. */
static inline cl_int ${p}_enqueue(${p}_state *state, cl_command_queue queue, ${", ".join(f"cl_mem {b.name}_buffer" for b in shared)}${scalars},
        cl_uint wait_count, const cl_event *wait_list, cl_event *event)
{
    const cl_mem buffers[] = {${in_order("{}_buffer")}};
${gathered(own, space)}\
    return cltune_enqueue(state ? state->own : NULL, queue, buffers, ${"&scalars" if space.scalars else "NULL"}, wait_count, wait_list, event);
}
</%def>

<%def name="gathered(own, space)">\
% if space.scalars:
    ${own}_scalars scalars;
% endif
% for name in scalars_of(space, True):
    if (!state)
        return CL_INVALID_VALUE;
    memcpy(&scalars.${name}_value, &state->${name}, sizeof state->${name});
% endfor
% for name, value in scalars_of(space, False).items():
  % if c.value_type(value.dtype):
    scalars.${name}_value = ${name}_value;
  % else:
    if (!${name}_value)
        return CL_INVALID_VALUE;
    memcpy(scalars.${name}_value, ${name}_value, sizeof scalars.${name}_value);
  % endif
% endfor
</%def>
