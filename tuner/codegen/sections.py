"""What a header holds of one space with one dtype: one config, or all that stored results give."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from tuner.codegen import comparison, variables
from tuner.codegen.included import IncludedSizes
from tuner.codegen.programs import Programs, SourceTracer
from tuner.codegen.stored_results import TableFiller
from tuner.codegen.tables import DeviceRow, Host, ResultRow, Tables
from tuner.codegen.traced_space import TracedSpace
from tuner.errors import NotTunedError, RequestError, UsersCodeError
from tuner.expr.symbols import Variable
from tuner.hardware.device import KINDS, Device, Kind, is_all, is_index, kinds_named
from tuner.measure import case_sizes
from tuner.measure.setup import Setup
from tuner.objective import Objective, is_resident
from tuner.runtime.devices import contenders, device_for, present_devices
from tuner.runtime.query import Found, Query
from tuner.runtime.relevance import RELATIONS, StoredResult, kinds_served
from tuner.space.plan import Plan
from tuner.space.problem import Problem
from tuner.space.size import Named
from tuner.space.space import BaseSpace
from tuner.store.reader import Reader
from tuner.store.records import StoredDevice, StoredSearch
from tuner.store.selection import of_device
from tuner.text import counted
from tuner.trial import CHUNKS, STRATEGY_NAMES, Config, Value, kernel_part


@dataclass(frozen=True)
class Section:
    prefix: str
    summary: Sequence[str]
    traced: TracedSpace
    sizes: IncludedSizes
    tables: Tables
    programs: Programs
    # For each config of the tables, an expression for the number of its program.
    program_numbers: Sequence[Any]
    # The memory strategies that it has code for.
    strategies: set[str]
    # For each dimension, as in `cltune_comparison`.
    shortest: Sequence[int]
    number_types: Mapping[str, comparison.NumberType] | None
    # False if it is for the kernel's time alone, so that `run` just copies.
    has_memory: bool = True
    # Whether the export has checked the configs at a ragged size.
    was_checked: bool = False


def of_one_config(
    query: Query, found: Found, prefix: str, summary: Sequence[str], plain: Config | None
) -> Section:
    """`plain` takes the place of a baseline that is wrong."""
    space, problem = query.space, query.problem(found.objective)
    baseline = problem.baseline
    if plain:
        baseline = problem.adapted(plain) or found.config
    configs = [kernel_part(baseline), kernel_part(found.config)]
    params = {name: tuple(dict.fromkeys(x[name] for x in configs)) for name in space.params}
    sizes = IncludedSizes.only(query.size)
    tables = Tables(params, sizes)
    tables.baselines = tables.add_leaf([tables.entry(configs[0])])

    tuned, direct = _as_run(problem, found.config), _for_direct_arrays(query, found)
    tables.results.append((str(query.size), _only_result(tables, query, found, tuned)))
    tables.direct = tables.entry(direct).host

    programs = Programs(space.alignment_of)
    plans = [problem.plan(row.config) for row in tables.configs]
    needs_comparing = len(plans) > 1
    short = comparison.shortest_of_one_size(problem, configs) if needs_comparing else {}
    chunked = [query.problem("call").plan(config) for config in (tuned, direct)]
    return Section(
        prefix=prefix,
        summary=summary,
        traced=_traced_at_one_size(problem, tables, sizes, found.config, short, chunked),
        sizes=sizes,
        tables=tables,
        programs=programs,
        program_numbers=[programs.number(plan.source, plan.options) for plan in plans],
        strategies=tables.strategies,
        shortest=[short.get(name, comparison.WHOLE) for name in sizes.values],
        number_types=comparison.number_types(space, query.size) if needs_comparing else None,
    )


def _as_run(problem: Problem, config: Config) -> Config:
    """A config that cannot run at the size of a chunk gets one chunk."""
    return config if problem.plan(config).overlap else {**config, CHUNKS: 1}


def _for_direct_arrays(query: Query, found: Found) -> Config:
    """A header checks no chunks. So it gets other chunks only if they are known to be right."""
    host = query.with_direct(found).direct
    if not (query.device.shares_host or found.direct_ms or query.space.is_built_in):
        host.pop(CHUNKS, None)
    # Page-locked arrays need no staging.
    host = {name: "copy" if value == "pinned" else value for name, value in host.items()}
    return _as_run(query.problem("call"), {**found.config, **host})


def _only_result(tables: Tables, query: Query, found: Found, config: Config) -> ResultRow:
    device = DeviceRow.of(StoredDevice.of(query.device), query.device.driver, False, Host())
    if not (query.device.is_here or found.is_exact):
        # Nothing has verified the config on that model, so no device may be taken for it.
        device = device._replace(model_names="")
    leaf = tables.add_leaf([tables.entry(config, tables.add_device(device))])
    size = tables.add_size(query.size.dims)
    return ResultRow(
        device=0,
        dtype=query.space.dtypes.index(query.size.dtype),
        low=size,
        high=size,
        nodes=(leaf,) * len(RELATIONS),
    )


def _traced_at_one_size(
    problem: Problem,
    tables: Tables,
    sizes: IncludedSizes,
    config: Config,
    short: Mapping[str, int],
    chunked: Sequence[Plan],
) -> TracedSpace:
    """A dimension is a real number, unless a chunk or a comparison gives it other lengths."""
    space, example = problem.space, {**config, **problem.context}
    values = {**example, **variables.config_variables(tables.params)}
    chunks = [chunk for plan in chunked if plan.overlap for chunk in plan.overlap.chunks]
    for position, name in enumerate(sizes.values):
        lengths = {example[name], short.get(name, example[name])}
        if space.split and name == space.split.axis:
            lengths |= {len(chunk.rows) for chunk in chunks}
        if len(lengths) > 1:
            values[name] = variables.dimension(space, name, position, sorted(lengths))
    return TracedSpace(space, values, example, lambda variable: variable.values)


def of_stored_results(
    reader: Reader,
    space: BaseSpace,
    selectors: Sequence[Device | str | int],
    sizes: IncludedSizes,
    objective: Objective | None,
    prefix: str,
    db: Path,
) -> Section:
    results, kinds = _chosen_results(reader, space, selectors)
    is_right = _checker(space, sizes, results, db)
    devices = {(x.device.limits, x.device.kind): x.device.as_device(x.driver) for x in results}
    drawer = variables.SampleDrawer(space, sizes, [*filter(None, devices.values())])
    dims = variables.size_variables(space, sizes)
    traced = _traced_for_any_device(space, sizes, dims, drawer)
    filler = TableFiller(reader, traced, sizes, drawer, objective, is_right or (lambda _: True))
    tables = filler.filled(results, kinds)

    programs = Programs(space.alignment_of)
    tracer = SourceTracer(traced, sizes, dims, drawer, programs)
    numbers = [tracer.program_of(row) for row in tables.configs]
    if not programs.programs:
        raise RequestError(f"No config of {space.name} is left for the header. Run a search first.")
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
        tables=tables,
        programs=programs,
        program_numbers=numbers,
        strategies=tables.strategies | {x for x in STRATEGY_NAMES if not x.startswith("svm")},
        shortest=comparison.shortest_of_tables(space, sizes, [x.config for x in tables.configs]),
        number_types=number_types,
        has_memory=not (objective and is_resident(objective)),
        was_checked=is_right is not None,
    )


def _traced_for_any_device(
    space: BaseSpace, sizes: IncludedSizes, dims: Mapping[str, Any], drawer: variables.SampleDrawer
) -> TracedSpace:
    listed = variables.lengths_of(sizes.values)

    def values_of(variable: Variable) -> Sequence[int]:
        return variable.values or listed.get(variable.name) or drawer.usual_values(variable)

    values = {
        **variables.config_variables(space.params),
        **variables.with_short_lengths(space, sizes, dims, comparison.short_lengths(space, sizes)),
        "device": variables.device_variables(),
    }
    example = {**space.defaults, **sizes.example.context, "device": variables.plain_device("cpu")}
    return TracedSpace(space, values, example, values_of)


def _chosen_results(
    reader: Reader, space: BaseSpace, selectors: Sequence[Device | str | int]
) -> tuple[list[StoredResult], list[Kind]]:
    """The results for these devices, and their kinds. A stored device's name gives only its own."""
    stored = reader.sources(space)
    if any(map(is_all, selectors)) or not (selectors or present_devices()):
        return stored, [*KINDS]
    chosen: list[StoredResult] = []
    kinds: set[str] = set()
    for selector in [*selectors] or [""]:
        text = str(selector).strip().casefold()
        is_name = text and not (isinstance(selector, Device) or is_index(text) or kinds_named(text))
        named = of_device(selector, stored) if is_name else []
        if named:
            chosen += named
            kinds.update(result.device.kind for result in named)
        else:
            own = kinds_named(text) or [device_for(reader, space.name, selector).kind]
            chosen += [x for x in stored if {*own} & {*kinds_served(x.device.kind)}]
            kinds.update(own)
    return [x for x in stored if x in chosen], [x for x in KINDS if x in kinds] or [*KINDS]


def _checker(
    space: BaseSpace, sizes: IncludedSizes, results: Sequence[StoredResult], path: Path
) -> Callable[[Config], bool] | None:
    """A header has no reference. So a user's kernel is checked now. None if that cannot be done."""
    tuned = {result.device.id for result in results}
    is_built_in = space.is_built_in
    here = [] if is_built_in else contenders([x for x in present_devices() if x.id in tuned])
    if not here:
        return None
    example = Problem(space, sizes.example, here[0], "kernel")
    if replace(Setup.of(example), given={}).may_need_real_inputs:
        return None
    # Imported here, because it loads OpenCL.
    from tuner.runtime.checks import CheckedLookup

    searched = (x.size for x in results if isinstance(x, StoredSearch) and sizes.has(x.size))
    starts = [sizes.example, *(sizes.example.changed(size.dims) for size in searched)]
    free = [name for name in space.dims if sizes.values[name] is None]

    @cache
    def is_right(items: tuple[tuple[str, Value], ...]) -> bool:
        config = dict(items)
        try:
            problems = (Problem(space, size, here[0], "kernel") for size in starts)
            problem = next((each for each in problems if each.allows(config)), None)
            ragged = problem and case_sizes.ragged_problem(problem, config, free, case_sizes.RAGGED)
            if ragged and not Setup.of(ragged).may_need_real_inputs:
                query = Query(space, ragged.size, here[0], "kernel")
                CheckedLookup(path, False, config=config).choose(query)
        except NotTunedError as error:
            warnings.warn(f"{space.name}: Left out of the header. {error}", RuntimeWarning, 2)
            return False
        except UsersCodeError as error:
            warnings.warn(f"{space.name}: A config was not checked. {error}", RuntimeWarning, 2)
        return True

    return lambda config: is_right(tuple(config.items()))


def _summary(
    space: BaseSpace, sizes: IncludedSizes, tables: Tables, programs: Programs, shaping: set[str]
) -> Iterator[str]:
    yield f"{space.name} for any device, written by cltune."
    yield f"Sizes: {sizes}."
    for name, own in sizes.values.items():
        if name in shaping and own and len(own) > 2:
            yield (
                f"Each value of {name} needs its own kernel source. "
                f"Fewer values make the header smaller: --include {name}={own[0]},{own[1]}."
            )
    for name in sizes.variable_options:
        if isinstance(default := space.optional_dims[name], Named):
            yield f"{name} is {', '.join(f'{at} for {x}' for at, x in enumerate(default.names))}."
    fixed = [name for name in space.optional_dims if name not in sizes.variable_options]
    if fixed and sizes.can_resize:
        stated = ", ".join(f"{name}={sizes.example.spelling(name)}" for name in fixed)
        yield f"Fixed: {stated}. For other values, add --include {fixed[0]}=any or the like."
    if space.is_a_line and "axis" in space.optional_dims and sizes.can_resize:
        yield "axis=-1 gives a single result, axis=0 one for each column, axis=1 one for each row."
    if others := [dtype for dtype in space.dtypes if dtype != sizes.example.dtype]:
        dtype = sizes.example.dtype
        yield f"This is for {dtype} only. For {others[0]} too, use --dtype {dtype},{others[0]}."
    configs = counted(len(tables.configs), "config")
    yield f"It has {configs} in {counted(len(programs.programs), 'kernel source')}."
    roots = [(row.device, tables.nodes[row.nodes[0]]) for _, row in tables.results]
    used = dict.fromkeys(tables.devices[at].label for at, x in roots if x.length or x.product)
    yield from (f"Tuned on {label}." for label in used)
    if not used:
        yield "Not tuned. A search will find faster configs."
