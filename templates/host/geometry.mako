## A space's programs, buffers and launches. `C` prints a symbol or a number.
<%!
    import textwrap
    from functools import partial

    import numpy as np

    from tuner.codegen import c_text as c
    from tuner.codegen.c_expressions import function_body
    from tuner.space import plan
    from tuner.expr import tracing
    from tuner.expr.symbols import Symbol, Typed, kind_of, select
    from tuner.trial import STRATEGY_NAMES

    def indented(text):
        return textwrap.indent(text, "    ")

    def flags(buffer, cut):
        names = [buffer.role]
        if buffer.zeroed:
            names.append("zeroed")
        if buffer.name in cut:
            names.append("cut")
        return " | ".join(f"CLTUNE_{name.upper()}" for name in names)

    def axes(launch):
        return slice(3 if isinstance(launch.rank, Symbol) else launch.rank)

    def stores_images(launch):
        return any(getattr(leaf, "stores", False) is True for tree in launch.args for leaf in tracing.leaves(tree))
%>
<%def name="space(section)">\
<%
    p, traced, programs, space = f"{section.prefix}_cltune", section.traced, section.programs, section.traced.space
    kernels = list(dict.fromkeys(launch.kernel for launch in traced.launches))
    cut = space.split.cut if space.split else ()
    combined = [b for b in space.outputs if space.split and b.name not in cut]
    dimensions, types = list(section.sizes.values), section.number_types
%>\
/* The OpenCL C of ${c.comment(space.name)}. Its programs share their lines. */
static const char *const ${p}_lines[] = {
% for line in programs.lines:
    ${c.string(line)},
% endfor
};
static const int ${p}_lists[] = {
${c.rows(map(str, programs.lists))}
};
static const char *const ${p}_options[] = {
% for options in programs.options:
    ${c.string(" ".join(["-w", *options]))},
% endfor
};
static const cltune_source ${p}_sources[] = {
${c.rows(map(c.literal, programs.programs))}
};
static const char *const ${p}_kernels[] = {${", ".join(map(c.string, kernels))}};
static const int ${p}_buffers[] = {
% for number, buffer in enumerate(traced.buffers.values()):
    ${flags(buffer, cut)}, /* ${number}: ${buffer.name} */
% endfor
};
static const cltune_strategy ${p}_strategies[] = {
${c.rows(f"CLTUNE_STRATEGY_{name}" if name in section.strategies else "CLTUNE_NO_STRATEGY" for name in STRATEGY_NAMES)}
};
% if traced.images:
static const cltune_image_kind ${p}_images[] = {
  % for image, own in traced.images.items():
    {${own.buffer}, ${int(image.loads)}, ${int(image.stores)}, CL_MEM_${image.access}, CL_MEM_OBJECT_IMAGE${len(own.format.region)}D, {CL_${own.format.order}, CL_${own.format.channel_type}}},
  % endfor
};
% endif
% if space.scalars:

typedef struct {
  % for name, value in space.scalar_defaults.items():
    ${c.variable(f"{name}_value", value.dtype)};
  % endfor
} ${p}_scalars;
% endif

static inline void ${p}_measure_arrays(cltune_values *v, long long *bytes)
{
${function_body(partial(capture, measure, traced, False))}\
}

static inline void ${p}_measure(cltune_values *v, long long *bytes)
{
${function_body(partial(capture, measure, traced, True))}\
    ${p}_measure_arrays(v, bytes);
}

static inline cl_int ${p}_launch(cltune_lane *lane, cltune_values *v, const void *given)
{
% if space.scalars:
    const ${p}_scalars *scalars = (const ${p}_scalars *)given;
% endif
${function_body(partial(capture, launches, p, traced, kernels))}\
    (void)${"scalars" if space.scalars else "given"};
    return CL_SUCCESS;
}
% if combined:

static inline void ${p}_combine(int buffer, void *out, const void *parts, size_t bytes, int count)
{
  % for b in combined:
<% kind = c.number_type(traced.dtypes[b.name]) %>\
    for (size_t i = 0, values = bytes / sizeof(${kind}); buffer == ${traced.place(b.name)} && i < values; i++) {
        ${kind} all = ((const ${kind} *)parts)[i];
        for (size_t number = 1; number < (size_t)count; number++) {
            const ${kind} part = ((const ${kind} *)parts)[number * values + i];
    % if space.split.combine == "sum":
            all += part;
    % else:
            all = part ${"<" if space.split.combine == "min" else ">"} all${" || part != part" if kind in ("float", "double") else ""} ? part : all;
    % endif
        }
        ((${kind} *)out)[i] = all;
    }
  % endfor
}
% endif

% if types:
static const cltune_number_type ${p}_types[] = {
  % for name in traced.buffers:
    {${"0, 1, 0, 0, 0" if name not in types else "'{}', {}, {!r}, {!r}, {}".format(*types[name])}},
  % endfor
};
% endif
static const long long ${p}_shortest[] = ${c.literal([*section.shortest, 0])};

static inline void ${p}_set_defaults(void *scalars)
{
% for name, value in space.scalar_defaults.items():
    ${c.constant(f"{name}_default", value)};
    memcpy(&((${p}_scalars *)scalars)->${name}_value, &${name}_default, ${value.nbytes});
% endfor
    (void)scalars;
}

static const cltune_comparison ${p}_comparison = {${f"{p}_types" if types else "NULL"}, ${p}_shortest, ${f"sizeof({p}_scalars)" if space.scalars else 0}, ${p}_set_defaults};

static const cltune_space ${p}_space = {
    ${len(dimensions)}, ${len(traced.buffers)}, ${len(kernels)}, ${len(traced.images)}, ${len(traced.samplers)}, ${len(programs.programs)}, ${dimensions.index(space.split.axis) if space.split else -1},
    ${p}_buffers, ${p}_kernels, ${p}_options,
    ${p}_lines, ${p}_lists, ${p}_sources, ${p}_strategies,
    ${p}_measure, ${p}_launch, ${f"{p}_combine" if combined else "NULL"}, &${p}_comparison,
};
</%def>

<%def name="measure(traced, of_scratch, C)">\
% for number, buffer in enumerate(traced.buffers.values()):
  % if (buffer.role == "scratch") == of_scratch:
    bytes[${number}] = ${C(traced.nbytes[buffer.name])}; /* ${buffer.name} */
  % endif
% endfor
</%def>

<%def name="launches(p, traced, kernels, C)">\
<% numbered = list(enumerate(traced.launches)) %>\
% if traced.group_count is not None:
${count("group_count", traced.group_count, True, C)}\
% endif
% for at, launch in numbered:
  % if isinstance(launch.count, Symbol) and not launch.count_varies:
${count(f"count{at}", launch.count, launch.when, C)}\
  % endif
% endfor
${in_turn(p, traced, kernels, [(at, x) for at, x in numbered if not x.is_grouped], C)}\
% if traced.group_count is not None:
    for (long long group_iteration = 0; group_iteration < group_count; group_iteration++) {
${indented(capture(in_turn, p, traced, kernels, [(at, x) for at, x in numbered if x.is_grouped], C))}\
    }
% endif
</%def>

<%def name="count(name, value, when, C)">\
    const long long ${name} = ${C(value if when is True else select(when, value, 0))};
    if (${name} < 0 || ${name} > CLTUNE_LARGEST_DIMENSION)
        return CL_INVALID_VALUE;
</%def>

<%def name="in_turn(p, traced, kernels, numbered, C)">\
% for at, launch in numbered:
  % if isinstance(launch.count, Symbol) and launch.count_varies:
${count(f"count{at}", launch.count, launch.when, C)}\
  % endif
  % if launch.count is None:
    ${"" if launch.when is True else f"if ({C(launch.when)}) "}{
  % elif isinstance(launch.count, Symbol):
    for (long long iteration = 0; iteration < count${at}; iteration++) {
  % else:
    for (long long iteration = 0; iteration < ${launch.count}${"" if launch.when is True else f" && ({C(launch.when)})"}; iteration++) {
  % endif
        const long long grid[] = {${", ".join(map(C, launch.grid[axes(launch)]))}};
        const long long group[] = {${", ".join(map(C, launch.group[axes(launch)]))}};
        CLTUNE_TRY(cltune_use_kernel(lane, ${kernels.index(launch.kernel)})); /* ${c.comment(launch.kernel)} */
  % for position, tree in enumerate(launch.args):
${argument(p, traced, position, tree, C)}\
  % endfor
        CLTUNE_TRY(cltune_launch(lane, ${C(launch.rank)}, grid, group));
  % if stores_images(launch):
        CLTUNE_TRY(cltune_store_images(lane));
  % endif
    }
% endfor
</%def>

<%def name="argument(p, traced, position, tree, C)">\
% if tree is tracing.FAILED:
        return CL_INVALID_VALUE;
% elif isinstance(tree, tracing.Branch):
        if (${C(tree.condition)}) {
${indented(capture(argument, p, traced, position, tree.yes, C))}\
        } else {
${indented(capture(argument, p, traced, position, tree.no, C))}\
        }
% elif isinstance(tree, Typed) and tree.dtype.kind in "iu" and kind_of(tree.value) != "float":
        CLTUNE_PASS_WHOLE(lane, v, ${position}, ${c.type_of(tree.dtype)}, ${C(tree.value)});
% elif isinstance(tree, Typed):
        CLTUNE_PASS_VALUE(lane, ${position}, ${c.type_of(tree.dtype)}, ${C(tree.value)});
% elif isinstance(tree, np.generic):
        ${c.constant(f"value{position}", tree)};
        CLTUNE_TRY(clSetKernelArg(lane->kernel, ${position}, sizeof value${position}, &value${position}));
% elif isinstance(tree, plan.Formula):
        CLTUNE_TRY(clSetKernelArg(lane->kernel, ${position}, sizeof scalars->${tree.text}_value, &scalars->${tree.text}_value));
% elif isinstance(tree, plan.LocalBytes):
        CLTUNE_TRY(cltune_pass_local(lane, ${position}, ${C(tree.nbytes)}));
% elif isinstance(tree, plan.ImagePlan):
        CLTUNE_TRY(cltune_pass_image(lane, ${position}, ${p}_images, ${list(traced.images).index(tree)}, ${", ".join(map(C, traced.images[tree].region))}));
% elif isinstance(tree, plan.SamplerPlan):
        CLTUNE_TRY(cltune_pass_sampler(lane, ${position}, ${traced.samplers.index(tree)}, CL_${str(tree.normalized).upper()}, CL_ADDRESS_${tree.addressing}, CL_FILTER_${tree.filter}));
% else:
        CLTUNE_TRY(cltune_pass(lane, ${position}, ${C(tree)}));
% endif
</%def>
