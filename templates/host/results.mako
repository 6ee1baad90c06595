## What lookup.h picks from: the stored results as tables, and the space's conditions as functions.
<%!
    import textwrap
    from functools import partial

    from tuner.codegen import c_text as c
    from tuner.codegen import variables
    from tuner.codegen.c_expressions import function_body
    from tuner.codegen.tables import Host
    from tuner.runtime.relevance import class_dimensions
    from tuner.expr import tracing
    from tuner.expr import symbols

    def included(section):
        """The condition that a size has only included values. It trusts no variable's list."""
        for position, (name, values) in enumerate(section.sizes.values.items()):
            if values:
                length = variables.dimension(section.traced.space, name, position)
                yield name, symbols.any_of(*(length == value for value in values))

    def class_bits(section):
        names = class_dimensions(section.traced.space)
        return sum(1 << at for at, name in enumerate(section.sizes.values) if name in names)

    def cases(numbers):
        """The configs that have the same expression share it."""
        groups = {}
        for config, number in enumerate(numbers):
            groups.setdefault(symbols.identity(number), (number, []))[1].append(config)
        return groups.values()
%>
<%def name="tables(section)">\
<%
    p, traced, stored, space = f"{section.prefix}_cltune", section.traced, section.tables, section.traced.space
    labels = {
        name: [False, True] if variables.is_switch(values) else values
        for name, values in stored.params.items()
        if variables.is_switch(values) or variables.is_coded(values)
    }
    dtype = section.sizes.example.dtype
%>\
/* The stored results of ${c.comment(space.name)}. Each table ends with a row of zeros, as C allows no empty one. */
% for name, values in labels.items():
static const char *const ${p}_${name}_labels[] = {${", ".join(c.string(str(value)) for value in values)}};
% endfor
static const cltune_parameter ${p}_parameters[] = {
% for name, values in stored.params.items():
    {${c.string(name)}, ${f"{p}_{name}_labels" if name in labels else "NULL"}, ${int(variables.is_switch(values))}},
% endfor
    {NULL, NULL, 0},
};
static const long long ${p}_configs[] = {
% for number, row in enumerate(stored.configs):
    /* ${number} */ ${"".join(f"{variables.code_of(values, row.config[name])}," for name, values in stored.params.items())}
% endfor
    0,
};
/* ${", ".join(section.sizes.values)} */
static const long long ${p}_sizes[] = {
% for number, row in enumerate(stored.size_rows):
    /* ${number} */ ${"".join(f"{length}, " for length in row).rstrip()}
% endfor
    0,
};
static const cltune_stored_device ${p}_devices[] = {
% for row in stored.devices:
    ${c.literal(row)},
% endfor
    {"", "", "", "", "", 0, 0, 0, 0, 0, 0, 0, 0, {0, 0, 0}},
};
static const cltune_result ${p}_results[] = {
% for title, row in stored.results:
    /* ${c.comment(title)} */
    ${c.literal(row)},
% endfor
    {0, 0, 0, 0, {0}, 0, 0, 0, 0, 0, {0}, {0}, 0, {0, 0, 0}},
};
static const cltune_node ${p}_nodes[] = {
${c.rows(map(c.literal, stored.nodes))}
};
static const cltune_entry ${p}_entries[] = {
${c.rows([*map(c.literal, stored.entries), "{0, 0, {0, 0, 0}}"])}
};

/* The values that this header was exported for. */
static inline int ${p}_includes(cltune_values *v)
{
${function_body(partial(capture, conditions, [*included(section)]))}\
}

/* The sizes that the space takes. */
static inline int ${p}_takes(cltune_values *v)
{
${function_body(partial(capture, conditions, traced.size_conditions))}\
}

/* Whether a config can run at a size on a device. */
static inline int ${p}_fits(cltune_values *v)
{
${function_body(partial(capture, conditions, traced.conditions))}\
}

static inline long long ${p}_halo(cltune_values *v)
{
${function_body(lambda C: f"    return {C(traced.halo)};")}\
}

static inline long long ${p}_source(cltune_values *v, int config)
{
${function_body(partial(capture, sources, section.program_numbers))}\
}
% if stored.default is not None:

/* The config that the space suggests where nothing was tuned. */
static inline int ${p}_default(cltune_values *v, long long *config)
{
    (void)config;
${function_body(partial(capture, default, space, stored.default))}\
}
% endif

static const cltune_results ${p}_stored = {
    ${len(stored.params)}, /* parameter_count */
    ${len(stored.configs)}, /* config_count */
    ${len(stored.devices)}, /* device_count */
    ${len(stored.results)}, /* result_count */
    ${class_bits(section)}u, /* class_dimensions */
    ${space.dtypes.index(dtype)}, /* dtype */
    ${int(dtype == "float64")}, /* needs_float64 */
    ${int(space.is_built_in)}, /* is_built_in */
    ${int(section.was_checked)}, /* was_checked */
    ${int(section.has_memory)}, /* has_memory */
    ${int(stored.has_one_result)}, /* has_one_result */
    ${c.literal(stored.direct or Host())}, /* direct */
    ${stored.baselines}, /* baselines */
    ${p}_parameters, ${p}_configs, ${p}_sizes, ${p}_devices,
    ${p}_results, ${p}_nodes, ${p}_entries,
    ${p}_includes, ${p}_takes, ${p}_fits, ${p}_measure_arrays,
    ${p}_halo, ${p}_source, ${"NULL" if stored.default is None else f"{p}_default"},
};
</%def>

<%def name="conditions(labelled, C)">\
% for label, holds in labelled:
  % if holds is not True:
    /* ${c.comment(label)} */
    if (${C(symbols.negation(holds))})
        return 0;
  % endif
% endfor
    return 1;
</%def>

<%def name="sources(numbers, C)">\
    switch (config) {
% for number, configs in cases(numbers):
    ${" ".join(f"case {config}:" for config in configs)} return ${C(number)};
% endfor
    }
    return -1;
</%def>

<%def name="default(space, tree, C)">\
% if isinstance(tree, tracing.Branch):
    if (${C(tree.condition)}) {
${textwrap.indent(capture(default, space, tree.yes, C), "    ")}\
    }
${default(space, tree.no, C)}\
% elif tree is tracing.FAILED:
    return 0;
% else:
  % for position, (name, code) in enumerate(zip(space.params, tree)):
    % if code is not variables.UNSTATED:
    config[${position}] = ${C(code)}; /* ${name} */
    % endif
  % endfor
    return 1;
% endif
</%def>
