"""A range search on the page: its speed over size, and which config serves where."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tuner.reporting.building import parameter_order
from tuner.reporting.page import trials
from tuner.reporting.page.blocks import (
    Axis,
    Block,
    Column,
    Data,
    Fold,
    Plot,
    Row,
    Series,
    Settings,
    Text,
    anchor,
    rounded,
)
from tuner.reporting.page.contents import Contents, origin
from tuner.reporting.record import Record
from tuner.space.rule import Tree
from tuner.space.size import Size
from tuner.space.size_range import from_text
from tuner.store.records import StoredRule
from tuner.store.selection import label
from tuner.text import counted, percent, table
from tuner.trial import Trial

_DEFAULT = "the space's default"
_MOST_LEAVES_SHOWN = 6
_CLEARLY_SLOWER = 1.2


class _Served(NamedTuple):
    record: Record
    # The name of the config that the rule picks at that size, and its trial if it was timed there.
    name: str
    trial: Trial | None


class Range:
    def __init__(self, stored: StoredRule, contents: Contents) -> None:
        self.stored, self._rule = stored, stored.rule
        self._device, self._bounds = contents.names[stored.model], from_text(stored.rule.sizes)
        self._dims = [name for name, (low, high) in self._bounds.items() if low < high]
        # The searches of its single sizes. One with a run-off is a search of its own.
        self.records = [r for r in contents.records if self._holds(r) and not r.run_offs]
        self.trials = [trial for record in self.records for trial in record.trials]

    def _holds(self, record: Record) -> bool:
        search, stored = record.search, self.stored
        own = (search.space, search.fingerprint, search.model, search.size.dtype, search.objective)
        wanted = (stored.space, stored.fingerprint, stored.model, stored.dtype, stored.objective)
        if own != wanted or search.starter or stored.starter:
            return False
        size = self._size(record)
        return self._rule.nearest(size) == size

    def _size(self, record: Record) -> Size:
        """A stored size leaves out the optional dimensions that have their defaults."""
        if record.problem:
            return record.problem.size
        stored = record.search.size
        lacking = {name: low for name, (low, _) in self._bounds.items() if name not in stored.dims}
        return Size(stored.dims, stored.dtype, lacking)

    @property
    def answer(self) -> str:
        found = f"found a rule with {counted(len(self._rule.configs), 'config')}"
        if self._rule.share is None:
            return f"{found}. Too few sizes were measured to tell its speed at others."
        return (
            f"{found}, which reaches {percent(self._rule.share)} of each size's own best speed "
            "on sizes that it was not fitted to."
        )

    def fold(self, most: int) -> Fold:
        stored, rule = self.stored, self._rule
        identity = (*stored.model, stored.fingerprint, rule.sizes, stored.dtype, stored.objective)
        own = anchor("range", stored.space, *identity, origin(stored))
        leaves = [*self._leaves(rule.tree, {})]
        where: Block = table("The rule", [["sizes", "served by"], *leaves], labels=2)
        if len(leaves) > _MOST_LEAVES_SHOWN:
            where = Fold("Which config serves where", [where], counted(len(leaves), "case"))
        blocks: list[Block] = [Row([*self._plots()]), where, self._configs()]
        blocks += trials.failures(self.trials)
        if self._served:
            blocks.append(Fold("Sizes", [self._sizes(own)], counted(len(self._served), "size")))
            blocks.append(
                Fold("Trials", self._table(own, most), counted(len(self.trials), "trial"))
            )
        timed = {each.name: each for each in self._served if each.trial}
        for name, (record, _, trial) in sorted(timed.items()):
            assert trial
            title = f"Source of {name} at {record.search.size.text}"
            blocks.append(trials.source(title, record, trial))
        stated = f"objective {stored.objective}, template {stored.fingerprint}"
        blocks.append(Text(f"{label(stored)}. {rule.sizes} {stored.dtype}, {stated}.", "aside"))
        share = f", {percent(rule.share)} of each size's best" if rule.share else ""
        gist = f"{stored.objective}: {counted(len(rule.configs), 'config')}{share}"
        title = f"{stored.space} {rule.sizes.replace(',', ', ')} {stored.dtype} on {self._device}"
        return Fold(title, blocks, gist, own, origin(stored))

    def _leaves(self, node: Tree, limits: dict[str, tuple[float, float]]) -> Iterator[list[str]]:
        """Yields each leaf with the limits that lead to it, each product's as one interval."""
        if "configs" in node:
            words = (_interval(product, *ends) for product, ends in limits.items())
            yield [", ".join(words) or "all", _name(node)]
            return
        product, limit = "×".join(node["product"]), node["at_most"]
        over, at_most = limits.get(product, (-math.inf, math.inf))
        yield from self._leaves(node["then"], {**limits, product: (over, min(limit, at_most))})
        yield from self._leaves(node["else"], {**limits, product: (max(limit, over), at_most)})

    def _configs(self) -> Fold:
        configs = self._rule.configs
        names = [*dict.fromkeys(name for config in configs for name in config)]
        values = {name: [config.get(name, "-") for config in configs] for name in names}
        shared = {name: own[0] for name, own in values.items() if len({*own}) == 1}
        head = ["config", *map(str, range(1, len(configs) + 1))]
        rows = [[name, *map(str, own)] for name, own in values.items() if name not in shared]
        blocks: list[Block] = [table("Where they differ", [head, *rows])] if rows else []
        blocks += [Settings("In all of them", shared)] if shared else []
        return Fold("Configs", blocks, counted(len(configs), "config"))

    @cached_property
    def _served(self) -> list[_Served]:
        served = []
        for record in (record for record in self.records if record.best):
            leaf = self._rule.leaf(self._size(record))
            if leaf.get("default"):
                config = record.problem and record.problem.default
            else:
                config = self._rule.configs[leaf["configs"][0]] if leaf["configs"] else None
            timed = (trial for trial in record.trials if trial.config == config and trial.right)
            served.append(_Served(record, _name(leaf), min(timed, key=Trial.ms, default=None)))
        return sorted(served, key=lambda each: self._work(each.record))

    @cached_property
    def _counts_flops(self) -> bool:
        """Whether the flops grow faster with the size than the bytes, as in a matrix product."""
        searches = [record.search for record in self.records]
        ratios = [s.flops / s.traffic for s in searches if s.flops and s.traffic]
        return len(ratios) == len(searches) and max(ratios, default=0) > 2 * min(ratios, default=0)

    def _work(self, record: Record) -> float:
        return (record.search.flops if self._counts_flops else record.search.traffic) or 1

    def _plots(self) -> Iterator[Block]:
        if not self._served:
            yield Text("The times of its single sizes are not at hand.", "aside")
            return
        names = sorted({each.name for each in self._served})

        def speed(record: Record, trial: Trial) -> list[float | str]:
            work = self._work(record)
            return [work, rounded(work / trial.ms() / 1e6) or 0, record.search.size.text]

        missed = [
            speed(record, record.winner)
            for record, _, trial in self._served
            if not trial or trial.ms() > _CLEARLY_SLOWER * record.winner.ms()
        ]
        series = [Series("a faster config", missed, "rings")] if missed else []
        for style, own in enumerate(names):
            timed = [speed(r, trial) for r, name, trial in self._served if trial and name == own]
            series += [Series(own, timed, style=style)] if timed else []
        work, unit = ("flops", "GFLOP/s") if self._counts_flops else ("bytes moved", "GB/s")
        caption = (
            "A ring is the best config of a size, where the rule's is 20% slower or not timed."
        )
        y = Axis(f"{unit}, objective {self.stored.objective}")
        yield Plot("Speed over size", Axis(work), y, series, caption * bool(missed))
        # A choice such as an axis can be 0, which a log scale cannot show.
        lengths = [name for name in self._dims if self._bounds[name][0] > 0]
        if len(lengths) > 1:
            places: dict[str, list[list[float | str]]] = {name: [] for name in names}
            for record, name, _ in self._served:
                values = self._size(record).values
                places[name].append(
                    [values[lengths[0]], values[lengths[1]], record.search.size.text]
                )
            series = [Series(name, points) for name, points in places.items()]
            yield Plot("The config at each size", Axis(lengths[0]), Axis(lengths[1]), series)

    def _sizes(self, own: str) -> Data:
        names = sorted({each.name for each in self._served})
        times = ("its time, ms", "best time, ms", "% of the best speed")
        columns = [*map(Column, self._dims), Column("served by", names), *map(Column, times)]
        rows = []
        for record, name, trial in self._served:
            values, best = self._size(record).values, record.winner.ms()
            ms = trial.ms() if trial else None
            figures = [ms, best, ms and round(100 * best / ms)]
            rows.append(
                [*(values[x] for x in self._dims), names.index(name), *map(rounded, figures)]
            )
        return Data(f"{own}-sizes", columns, rows)

    def _table(self, own: str, most: int) -> list[Block]:
        """The dimensions count as parameters, so that the table can be filtered by them."""
        tried = []
        for record in self.records:
            size = {name: self._size(record).values[name] for name in self._dims}
            tried += [replace(trial, config={**size, **trial.config}) for trial in record.trials]
        names = [*self._dims, *parameter_order(self.records[0], self._rule.configs)]
        return list(trials.table(f"{own}-trials", tried, names, None, most))


def _name(leaf: Tree) -> str:
    is_default = leaf.get("default") or not leaf["configs"]
    return _DEFAULT if is_default else f"config {leaf['configs'][0] + 1}"


def _interval(product: str, over: float, at_most: float) -> str:
    if math.isinf(at_most):
        return f"{product} > {over:,}"
    return f"{f'{over:,} < ' * math.isfinite(over)}{product} ≤ {at_most:,}"
