"""Writes a C header: of one plan, or of all the plans that stored results give for many sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from mako.lookup import TemplateLookup

from tuner import folders
from tuner.codegen import comparison, variables
from tuner.codegen.included import MOST_DIMENSIONS, IncludedSizes
from tuner.codegen.programs import Programs, SourceTracer
from tuner.codegen.stored_tables import StoredTables, model_text
from tuner.codegen.traced_space import TracedSpace
from tuner.errors import RequestError
from tuner.hardware.device import Kind
from tuner.objective import Objective
from tuner.runtime.query import Found, Query
from tuner.runtime.relevance import Source
from tuner.space.catalog import is_built_in
from tuner.space.plan import Plan, digest
from tuner.space.size import Named
from tuner.space.source import read_source
from tuner.space.space import Space
from tuner.space.symbols import Variable
from tuner.store.reader import Reader
from tuner.store.records import StoredDevice
from tuner.text import counted
from tuner.trial import CHUNKS, STRATEGY_NAMES, Config, kernel_part

_FOLDER = folders.TEMPLATES / "host"
# The parts of the C code that all headers share, in their order.
_TO_COMPARE = ("patterns.h", "devices.h.mako", "compare.h")
_TO_CHOOSE = ("results.h", "relevance.h", "lookup.h")
_PARTS = (
    *("constants.h.mako", "arithmetic.h", "threads.h", "memory.h", "direct.h", "svm.h", "state.h"),
    *("launch.h", "images.h", "calls.h", *_TO_COMPARE, *_TO_CHOOSE),
)


class Fallback(NamedTuple):
    """In a header of one size: the plain config, for any device but the one that was verified."""

    source: int
    model: str
    driver: str


@dataclass(frozen=True)
class Section:
    """The functions and tables of one space with one dtype. It has a `plan` or `tables`."""

    prefix: str
    summary: Sequence[str]
    traced: TracedSpace
    sizes: IncludedSizes
    programs: Programs
    strategies: Sequence[str]
    # For each dimension, as in `cltune_comparison`.
    shortest: Sequence[int]
    number_types: Mapping[str, comparison.NumberType] | None
    plan: Plan | None = None
    tables: StoredTables | None = None
    objective: Objective | None = None
    # With `tables`: whether the export has checked their configs at a ragged size.
    was_checked: bool = False
    # For each config of the tables, an expression for the number of its program.
    program_numbers: Sequence[Any] = ()
    # With a `plan`: its variant for arrays from `alloc`, and whether those are page-locked.
    direct: Plan | None = None
    is_discrete: bool = False
    # With a `plan`: the codes of the "tuned" config, and of the "plain" one if that differs.
    parameters: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fallback: Fallback | None = None


def of_one_plan(
    query: Query,
    found: Found,
    plan: Plan,
    prefix: str,
    summary: Sequence[str],
    plain: Config | None,
) -> Section:
    """`plain` takes the place of a baseline that is wrong."""
    space, device, sizes = query.space, query.device, IncludedSizes.only(query.size)
    problem, direct = query.problem(found.objective), _direct_plan(query, found, plan)
    programs = Programs(space.alignment_of)
    programs.number(plan.source, plan.options)
    configs, fallback, short = {"tuned": found.config}, None, {}
    baseline = problem.baseline
    if plain:
        baseline = problem.adapted(plain) or found.config
    if kernel_part(baseline) != kernel_part(found.config):
        configs["plain"] = baseline
        model = model_text(StoredDevice.of(device)) if device.is_here or found.is_exact else ""
        plain_plan = problem.plan(baseline)
        source = programs.number(plain_plan.source, plain_plan.options)
        fallback = Fallback(source, model, device.driver)
        short = comparison.shortest_of_one_size(problem, [*configs.values()])

    params = {
        name: tuple(dict.fromkeys(config[name] for config in configs.values()))
        for name in space.params
    }
    example = {**found.config, **query.size.context, "device": device}
    values = {**example, **variables.config_variables(params)}
    chunks = [chunk for each in (plan, direct) if each.overlap for chunk in each.overlap.chunks]
    for position, name in enumerate(sizes.values):
        lengths = {example[name], short.get(name, example[name])}
        if space.split and name == space.split.axis:
            lengths |= {len(chunk.rows) for chunk in chunks}
        if len(lengths) > 1:
            values[name] = variables.dimension(space, name, position, sorted(lengths))
    return Section(
        prefix=prefix,
        summary=summary,
        traced=TracedSpace(space, values, example, lambda variable: variable.values),
        sizes=sizes,
        programs=programs,
        strategies=["copy", plan.memory_in, plan.memory_out, direct.memory_in, direct.memory_out],
        shortest=[short.get(name, comparison.WHOLE) for name in sizes.values],
        number_types=comparison.number_types(space, query.size) if fallback else None,
        plan=plan,
        direct=direct,
        is_discrete=not device.shares_host,
        parameters={
            label: [variables.code_of(own, config[name]) for name, own in params.items()]
            for label, config in configs.items()
        },
        fallback=fallback,
    )


def _direct_plan(query: Query, found: Found, plan: Plan) -> Plan:
    """A header checks no chunks. So it gets other chunks only if they are known to be right."""
    host = query.with_direct(found).direct
    if not (query.device.shares_host or found.direct_ms or is_built_in(query.space)):
        host.pop(CHUNKS, None)
    # Page-locked arrays need no staging.
    host = {name: "copy" if value == "pinned" else value for name, value in host.items()}
    return query.problem("call").plan({**found.config, **host}) if host else plan


def of_stored_results(
    reader: Reader,
    space: Space,
    sources: Sequence[Source],
    kinds: Sequence[Kind],
    sizes: IncludedSizes,
    objective: Objective | None,
    prefix: str,
    is_right: Callable[[Config], bool] | None,
) -> Section:
    if len(sizes.values) > MOST_DIMENSIONS:
        raise RequestError(
            f"{space.name} has over {MOST_DIMENSIONS} dimensions. Export it for one device."
        )
    devices = {(x.device.limits, x.device.kind): x.device.as_device(x.driver) for x in sources}
    sampler = variables.Sampler(space, sizes, [*filter(None, devices.values())])
    dims = variables.size_variables(space, sizes)

    listed = variables.lengths_of(sizes.values)

    def values_of(variable: Variable) -> Sequence[int]:
        return variable.values or listed.get(variable.name) or sampler.usual_values(variable)

    values = {
        **variables.config_variables(space.params),
        **variables.with_short_lengths(space, sizes, dims, comparison.short_lengths(space, sizes)),
        "device": variables.device_variables(),
    }
    example = {**space.defaults, **sizes.example.context, "device": variables.plain_device("cpu")}
    traced = TracedSpace(space, values, example, values_of)
    tables = StoredTables(
        reader, sources, traced, sizes, sampler, objective, kinds, is_right or (lambda _: True)
    )
    programs = Programs(space.alignment_of)
    tracer = SourceTracer(traced, sizes, dims, sampler, programs)
    numbers = [*map(tracer.program_of, tables.configs)]
    if not programs.programs:
        raise RequestError(f"No config of {space.name} is left for the header. Run a search first.")
    hosts = [
        *(x.host for x in tables.entries),
        *(x.winner for x in tables.results),
        *(x.latest for x in tables.devices),
    ]
    stored = {STRATEGY_NAMES[number] for host in hosts for number in host[:2] if number >= 0}
    strategies = [x for x in STRATEGY_NAMES if x in stored or not x.startswith("svm")]
    summary = [*_summary(space, sizes, tables, programs, tracer.shaping)]
    number_types = comparison.number_types(space, sizes.example)
    if not (number_types or is_right):
        summary.append(
            "Its configs cannot be checked, so they serve only the devices and sizes that they "
            "were tuned for. All else gets the baseline. To change that, export on a device that "
            "you tuned on, and give any integer inputs a fill."
        )
    return Section(
        prefix=prefix,
        summary=summary,
        traced=traced,
        sizes=sizes,
        programs=programs,
        strategies=strategies,
        shortest=comparison.shortest_of_tables(space, sizes, [x.config for x in tables.configs]),
        number_types=number_types,
        was_checked=is_right is not None,
        tables=tables,
        objective=objective,
        program_numbers=numbers,
    )


def _summary(
    space: Space, sizes: IncludedSizes, tables: StoredTables, programs: Programs, shaping: set[str]
) -> Iterator[str]:
    yield f"{space.name} for any device, written by cltune."
    yield f"Sizes: {sizes}."
    for name, own in sizes.values.items():
        if name in shaping and own and own[2:]:
            yield (
                f"{name} shapes the source, so each value has programs of its own. "
                f"Fewer values make the header smaller: --include {name}={own[0]},{own[1]}."
            )
    for name in sizes.variable_options:
        if isinstance(default := space.optional_dims[name], Named):
            yield f"{name} is {', '.join(f'{at} for {x}' for at, x in enumerate(default.names))}."
    fixed = [name for name in space.optional_dims if name not in sizes.variable_options]
    if fixed and sizes.can_resize:
        stated = ", ".join(f"{name}={sizes.example.spelling(name)}" for name in fixed)
        yield f"Fixed: {stated}. For other values, add --include {fixed[0]}=any or the like."
    if others := [dtype for dtype in space.dtypes if dtype != sizes.example.dtype]:
        yield f"The type shapes the source. For more: --dtype {sizes.example.dtype},{others[0]}."
    configs = counted(len(tables.configs), "config")
    yield f"It has {configs} in {counted(len(programs.programs), 'program')}."
    used = dict.fromkeys(
        tables.devices[row.device].texts[0]
        for row in tables.results
        if tables.nodes[row.node].length or tables.nodes[row.node].product
    )
    yield from (f"Tuned on {label}." for label in used)
    if not used:
        yield "Not tuned. A search will find faster configs."


@cache
def _lookup() -> TemplateLookup:
    return TemplateLookup([str(_FOLDER)], strict_undefined=True)


def _rendered(name: str, **values: Any) -> str:
    is_template = name.endswith(".mako")
    return (
        _lookup().get_template(name).render(**values)
        if is_template
        else read_source(_FOLDER / name)
    )


def as_text(prefix: str, sections: Sequence[Section]) -> str:
    if prefix == "cltune":
        raise RequestError("A header's own names start with cltune. Give another with --name.")
    unused = set() if any(section.tables for section in sections) else set(_TO_CHOOSE)
    if not any(section.tables or section.fallback for section in sections):
        unused |= set(_TO_COMPARE)
    if not any(section.traced.images or section.traced.samplers for section in sections):
        unused.add("images.h")
    if not any(x.startswith("svm") for section in sections for x in section.strategies):
        unused.add("svm.h")
    shared = {name: _rendered(name) for name in _PARTS}
    parts = {x.partition(".")[0].upper(): text for x, text in shared.items() if x not in unused}
    own = "".join(_rendered("section.mako", section=section) for section in sections)
    values = {"prefix": prefix, "sections": sections, "version": digest(shared)[:7]}
    # The same header may be included twice. Another with the same names must not be skipped.
    values |= {"guard": f"{prefix.upper()}_CLTUNE_HEADER", "contents": digest(own)[:7]}
    return _rendered("header.h.mako", parts=parts, own=own, **values)
