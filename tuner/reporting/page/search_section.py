"""The first question: what did my searches find?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tuner.objective import deciding_metric, is_resident, timed
from tuner.reporting.compare import parameter_order
from tuner.reporting.comparison import Suggestion, kernel_note, retiming_note
from tuner.reporting.page import trials
from tuner.reporting.page.blocks import (
    Block,
    Column,
    ColumnPlots,
    Data,
    Figure,
    Figures,
    Fold,
    Plot,
    PlotAxis,
    Question,
    Row,
    Series,
    Settings,
    Text,
    anchor,
    rounded,
)
from tuner.reporting.page.contents import Contents, identity, origin
from tuner.reporting.review import Review
from tuner.space.rule import Tree
from tuner.space.size import Size
from tuner.space.size_range import from_text
from tuner.store.records import StoredRule
from tuner.store.selection import conditions, label
from tuner.text import counted, figures, joules, milliseconds, number, percent, table
from tuner.trial import ENERGY_J, WATTS, Trial, beats, describe, host_part

# So many trials are on a page in all, and so many of one search.
_PAGE_TRIALS, _MOST_TRIALS, _LEAST_TRIALS = 100_000, 5_000, 50
# Earlier searches are folded away together.
_MOST_LISTED = 8
# Arrays from `Tuned.empty` are mentioned if they take under this share of the time.
_WORTH_SAYING = 0.9
_HOSTS = "These ran on several hosts. So compare devices by their kernels, and not by whole calls."
_OTHERS = {
    "imported": "Imported from other tuners",
    "results file": "From your results files",
    "starter": "Starter results that ship with cltune",
}
_DEFAULT = "the space's default"
_MOST_LEAVES_SHOWN = 6
_CLEARLY_SLOWER = 1.2


@dataclass(frozen=True)
class _Card:
    """One search on the page. `answer` ends the sentence that the section starts with."""

    space: str
    fold: Fold
    answer: str
    has_winner: bool = True


def question(contents: Contents) -> Question:
    by_origin: dict[str, list[_Card]] = {}
    for card in _cards(contents):
        by_origin.setdefault(card.fold.badge, []).append(card)
    own = by_origin.get("yours", [])
    blocks = [
        *_answer(own, by_origin.get("imported", []), contents),
        *_listed(own, opens_first=True),
    ]
    for whose, title in _OTHERS.items():
        if cards := by_origin.get(whose):
            is_main = whose == "imported" and not own
            if whose == "imported":
                inner = _listed(cards, is_main)
            else:
                inner = [Text(_HOSTS, "aside"), *_by_space(cards)]
            count = _searches(len(cards))
            blocks.append(Fold(title, inner, count, whose.replace(" ", "-"), is_open=is_main))
    return Question("searches", "Searches", "What did my searches find?", blocks)


def _searches(count: int) -> str:
    return "1 search" if count == 1 else f"{count:,} searches"


def _answer(own: Sequence[_Card], imported: Sequence[_Card], contents: Contents) -> Iterator[Block]:
    if own:
        which = "Your latest search" if len(own) > 1 else "Your search"
        yield Text(f"{which}, {own[0].fold.title}, {own[0].answer}", "answer")
        if len(own) > 1:
            failed = sum(not card.has_winner for card in own)
            rest = f"No config worked in {failed:,}." if failed else "Each found a winner."
            yield Text(f"You have {_searches(len(own))}. {rest}")
    elif imported:
        yield Text(f"Your latest import, {imported[0].fold.title}, {imported[0].answer}", "answer")
    else:
        yield Text("This report holds no search of your own.", "answer")
        runnable = (space.origin for space in contents.spaces.values() if space and space.origin)
        command = contents.commands.line("search", space=next(runnable, "add"))
        yield Suggestion("Start one, and then write the report again:", command)


def _listed(cards: Sequence[_Card], opens_first: bool) -> list[Block]:
    folds = [replace(card.fold, is_open=opens_first and not at) for at, card in enumerate(cards)]
    earlier = cards[_MOST_LISTED:]
    rest = [Fold("Earlier ones", _by_space(earlier), _searches(len(earlier)))] if earlier else []
    return [*folds[:_MOST_LISTED], *rest]


def _by_space(cards: Sequence[_Card]) -> list[Block]:
    spaces: dict[str, list[Block]] = {}
    for card in cards:
        spaces.setdefault(card.space, []).append(card.fold)
    if len(spaces) == 1:
        return spaces.popitem()[1]
    return [Fold(space, folds, _searches(len(folds))) for space, folds in spaces.items()]


def _cards(contents: Contents) -> Iterator[_Card]:
    """A range search is one card, which stands where its latest size would."""
    found = [_RangeCard(rule, contents) for rule in contents.rules]
    range_of = {review: each for each in found[::-1] for review in each.reviews}
    searched = (
        range_of.get(review, review) for review in contents.reviews if review.trials or review.best
    )
    shown = [*dict.fromkeys([*searched, *found])]
    most = _trials_of_each([len(each.trials) for each in shown])
    for each in shown:
        if isinstance(each, Review):
            yield _card(each, contents.names[each.search.model], most)
        else:
            yield _Card(each.stored.space, each.fold(most), each.answer)


def _trials_of_each(counts: Sequence[int]) -> int:
    """The most trials that one search may show, so that all fit on the page."""
    most = _MOST_TRIALS
    while most > _LEAST_TRIALS and sum(min(count, most) for count in counts) > _PAGE_TRIALS:
        most -= _LEAST_TRIALS
    return most


# The card of one search


def _card(review: Review, device: str, most: int) -> _Card:
    search, best = review.search, review.best
    own = anchor("search", search.space, *identity(search))
    title = f"{review.title} on {device}"
    names = parameter_order(review, [trial.config for trial in [*review.trials[:1], best] if trial])
    blocks: list[Block] = []
    if best:
        pair = review.against_baseline()
        gist, answer = _outcome(review, pair)
        blocks += _winner(review, pair, names)
    else:
        gist = "no config worked"
        answer = f"found no config that works: {trials.causes(review.trials)}."
    blocks += trials.failures(review.trials, is_open=not best)
    if best:
        blocks += trials.launches(review)
        blocks += trials.phases(review)
        if len(review.trials) > 1:
            blocks.append(Fold("Time by parameter", [ColumnPlots(f"{own}-trials")]))
    if review.trials:
        listing = list(trials.table(f"{own}-trials", review.trials, names, best, most))
        blocks.append(Fold("Trials", listing, counted(len(review.trials), "trial")))
    if not search.foreign and (shown := best or next(iter(review.trials), None)):
        title_of_source = "Source of the winner" if best else "Source of the first trial"
        blocks.append(trials.source(title_of_source, review, shown))
    stated = conditions(
        search.size, search.objective, None if search.foreign else search.fingerprint
    )
    blocks.append(Text(f"{label(search)}. {stated}.", "aside"))
    fold = Fold(title, blocks, f"{search.objective}: {gist}", own, origin(search))
    return _Card(search.space, fold, answer, bool(best))


def _outcome(review: Review, pair: tuple[Trial, Trial] | None) -> tuple[str, str]:
    """Returns a few words on the winner, and the end of a sentence."""
    time = milliseconds(review.winner.ms())
    what = {"kernel": "kernel", "stream": "frame"}.get(timed(review.search.objective), "call")
    found = f"found a {what} of {time}"
    goal, metrics = deciding_metric(review.search.objective), review.winner.metrics
    if goal in metrics:
        own = joules(metrics[goal]) if goal == ENERGY_J else figures({goal: metrics[goal]})
        return f"{own}, {time}", f"{found} with {own}."
    if pair is None:
        return time, f"{found} as the best of {counted(len(review.trials), 'trial')}."
    winner, baseline = pair
    if not baseline.right:
        return time, f"{found}. The baseline failed ({baseline.status})."
    if not beats(winner, baseline):
        return f"{time}, no gain", f"{found}, and nothing that beats the baseline."
    gain = f"{baseline.ms() / winner.ms():.2f}×"
    return f"{time}, {gain} the baseline", f"{found}, which is {gain} as fast as the baseline."


def _winner(
    review: Review, pair: tuple[Trial, Trial] | None, names: Sequence[str]
) -> Iterator[Block]:
    best, search = review.winner, review.search
    yield Figures(list(_figures(review, pair)))
    row: list[Block] = [
        Settings("Winner", {name: best.config[name] for name in names if name in best.config})
    ]
    # Another tuner's file may hold all configs in order, which is no search.
    if len(review.trials) > 1 and not search.foreign and any(t.right for t in review.trials):
        row.append(trials.progress(review))
    row += trials.time_against_energy(review)
    if notes := _notes(review):
        yield Text(notes, "aside")
    yield Row(row)


def _notes(review: Review) -> str:
    """What a reader should know before trusting the winner's figures."""
    best, search = review.winner, review.search
    notes = [kernel_note(review.own_kernel.source)]
    if (review.own_kernel.roofline_share or 0) > 1:
        notes.append("Caches and streaming stores can exceed the roofline.")
    notes.append(retiming_note(best.ms(), review.retimed_ms))
    if review.space and not review.is_current and not search.foreign:
        notes.append(f"This search ran another version of {search.space} than today's.")
    if not (search.starter or search.foreign or best.won_run_off):
        notes.append("No run-off has confirmed this winner, so it is only the fastest trial.")
    if (direct := search.direct()) and direct.ms() < _WORTH_SAYING * best.ms():
        notes.append(
            f"On arrays from tuned.empty(), the call takes {milliseconds(direct.ms())} with "
            f"{describe(host_part(direct.config))}."
        )
    return " ".join(filter(None, notes))


def _figures(review: Review, pair: tuple[Trial, Trial] | None) -> Iterator[Figure]:
    best, kernel, objective = review.winner, review.own_kernel, review.search.objective
    interval = " to ".join(map(number, best.interval_ms or ()))
    if best.energy_j:
        yield Figure(joules(best.energy_j), f"a call, at {number(best.metrics.get(WATTS, 0))} W")
    for name, value in best.metrics.items():
        if name not in (ENERGY_J, WATTS):
            yield Figure(f"{value:.4g}", name)
    what = f"{timed(objective)}, 95% interval {interval}" if interval else timed(objective)
    yield Figure(milliseconds(best.ms()), what)
    if pair and pair[1].right:
        winner, baseline = pair
        gain = f"{baseline.ms() / winner.ms():.2f}×" if beats(winner, baseline) else "No gain"
        yield Figure(gain, f"over the baseline's {milliseconds(baseline.ms())}")
    rates = [(kernel.gflops, "GFLOP/s"), (kernel.gbs, "GB/s")]
    speeds = ", ".join(f"{number(rate)} {unit}" for rate, unit in rates if rate)
    if not is_resident(objective) or speeds:
        yield Figure(milliseconds(kernel.ms), ": ".join(filter(None, ["kernel", speeds])))
    if kernel.roof and kernel.roofline_share:
        yield Figure(percent(kernel.roofline_share), f"of the roofline, set by {kernel.roof.limit}")
    elif speeds:
        yield Figure("?", "of the roofline: the device has no probe")
    failed = sum(not trial.right for trial in review.trials)
    yield Figure(f"{len(review.trials):,}", f"trials, {f'{failed:,}' if failed else 'none'} failed")


# The card of a range search: its speed over size, and which config serves where


class _Served(NamedTuple):
    review: Review
    # The name of the config that the rule picks at that size, and its trial if it was timed there.
    name: str
    trial: Trial | None


class _RangeCard:
    def __init__(self, stored: StoredRule, contents: Contents) -> None:
        self.stored, self._rule = stored, stored.rule
        self._device, self._bounds = contents.names[stored.model], from_text(stored.rule.sizes)
        self._dims = [name for name, (low, high) in self._bounds.items() if low < high]
        # The searches of the range's single sizes. A search with a run-off gets its own card.
        self.reviews = [r for r in contents.reviews if self._holds(r) and not r.run_offs]
        self.trials = [trial for review in self.reviews for trial in review.trials]

    def _holds(self, review: Review) -> bool:
        search, stored = review.search, self.stored
        own = (search.space, search.fingerprint, search.model, search.size.dtype, search.objective)
        wanted = (stored.space, stored.fingerprint, stored.model, stored.dtype, stored.objective)
        if own != wanted or search.starter or stored.starter:
            return False
        size = self._size(review)
        return self._rule.nearest(size) == size

    def _size(self, review: Review) -> Size:
        """A stored size leaves out the optional dimensions that have their defaults."""
        if review.problem:
            return review.problem.size
        stored = review.search.size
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
        examples = {name: (review, trial) for review, name, trial in self._served if trial}
        for name, (review, trial) in sorted(examples.items()):
            title = f"Source of {name} at {review.search.size.text}"
            blocks.append(trials.source(title, review, trial))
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
            yield [", ".join(words) or "all", _leaf_name(node)]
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
        if shared:
            blocks.append(Settings("In all of them", shared))
        return Fold("Configs", blocks, counted(len(configs), "config"))

    @cached_property
    def _served(self) -> list[_Served]:
        served = []
        for review in self.reviews:
            if not review.best:
                continue
            leaf = self._rule.leaf(self._size(review))
            if leaf.get("default"):
                config = review.problem and review.problem.default
            else:
                config = self._rule.configs[leaf["configs"][0]] if leaf["configs"] else None
            own = (trial for trial in review.trials if trial.config == config and trial.right)
            served.append(_Served(review, _leaf_name(leaf), min(own, key=Trial.ms, default=None)))
        return sorted(served, key=lambda each: self._work(each.review))

    @cached_property
    def _counts_flops(self) -> bool:
        """Whether the flops grow faster with the size than the bytes, as in a matrix product."""
        searches = [review.search for review in self.reviews]
        ratios = [s.flops / s.traffic for s in searches if s.flops and s.traffic]
        return len(ratios) == len(searches) and max(ratios, default=0) > 2 * min(ratios, default=0)

    def _work(self, review: Review) -> float:
        return (review.search.flops if self._counts_flops else review.search.traffic) or 1

    def _plots(self) -> Iterator[Block]:
        if not self._served:
            yield Text("The times of its single sizes are not at hand.", "aside")
            return
        names = sorted({each.name for each in self._served})

        def speed(review: Review, trial: Trial) -> list[float | str]:
            work = self._work(review)
            return [work, rounded(work / trial.ms() / 1e6) or 0, review.search.size.text]

        missed = [
            speed(review, review.winner)
            for review, _, trial in self._served
            if not trial or trial.ms() > _CLEARLY_SLOWER * review.winner.ms()
        ]
        series = [Series("a faster config", missed, "rings")] if missed else []
        for style, own in enumerate(names):
            points = [speed(r, trial) for r, name, trial in self._served if trial and name == own]
            if points:
                series.append(Series(own, points, style=style))
        work, unit = ("flops", "GFLOP/s") if self._counts_flops else ("bytes moved", "GB/s")
        caption = (
            "A ring is the best config of a size, where the rule's is 20% slower or not timed."
        )
        y = PlotAxis(f"{unit}, objective {self.stored.objective}")
        yield Plot("Speed over size", PlotAxis(work), y, series, caption if missed else "")
        yield from self._config_at_each_size(names)

    def _config_at_each_size(self, names: Sequence[str]) -> Iterator[Plot]:
        # A choice such as an axis can be 0, which a log scale cannot show.
        lengths = [name for name in self._dims if self._bounds[name][0] > 0]
        if len(lengths) > 1:
            places: dict[str, list[list[float | str]]] = {name: [] for name in names}
            for review, name, _ in self._served:
                values = self._size(review).values
                places[name].append(
                    [values[lengths[0]], values[lengths[1]], review.search.size.text]
                )
            series = [Series(name, points) for name, points in places.items()]
            yield Plot(
                "The config at each size", PlotAxis(lengths[0]), PlotAxis(lengths[1]), series
            )

    def _sizes(self, own: str) -> Data:
        names = sorted({each.name for each in self._served})
        times = ("its time, ms", "best time, ms", "% of the best speed")
        columns = [*map(Column, self._dims), Column("served by", names), *map(Column, times)]
        rows = []
        for review, name, trial in self._served:
            values, best = self._size(review).values, review.winner.ms()
            ms = trial.ms() if trial else None
            cells = [ms, best, round(100 * best / ms) if ms else None]
            rows.append([*(values[x] for x in self._dims), names.index(name), *map(rounded, cells)])
        return Data(f"{own}-sizes", columns, rows)

    def _table(self, own: str, most: int) -> list[Block]:
        """The dimensions count as parameters, so that the table can be filtered by them."""
        tried = []
        for review in self.reviews:
            size = {name: self._size(review).values[name] for name in self._dims}
            tried += [replace(trial, config={**size, **trial.config}) for trial in review.trials]
        names = [*self._dims, *parameter_order(self.reviews[0], self._rule.configs)]
        return list(trials.table(f"{own}-trials", tried, names, None, most))


def _leaf_name(leaf: Tree) -> str:
    is_default = leaf.get("default") or not leaf["configs"]
    return _DEFAULT if is_default else f"config {leaf['configs'][0] + 1}"


def _interval(product: str, over: float, at_most: float) -> str:
    if math.isinf(at_most):
        return f"{product} > {over:,}"
    if math.isinf(over):
        return f"{product} ≤ {at_most:,}"
    return f"{over:,} < {product} ≤ {at_most:,}"
