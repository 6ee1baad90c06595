"""The first question: what did my searches find?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from tuner.objective import deciding_metric, in_words, is_resident, timed
from tuner.reporting.compare import parameter_order
from tuner.reporting.comparison import Suggestion, kernel_note, retiming_note
from tuner.reporting.page import failures, trials, what_matters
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
from tuner.reporting.page.contents import Contents, identity, origin, rule_identity
from tuner.reporting.page.survey import Survey
from tuner.reporting.review import Review
from tuner.space.rule import Tree
from tuner.space.size import Size
from tuner.space.size_range import from_text
from tuner.store.records import StoredRule
from tuner.store.selection import conditions, label
from tuner.text import counted, figures, joules, listed, milliseconds, number, percent, table
from tuner.trial import CAUSES, ENERGY_J, NOISE, WATTS, Trial, describe, host_part
from tuner.tuning.result import sure_gain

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
_PER = {
    "call": "a call",
    "stream": "a frame",
    "first-call": "for a first call",
    "kernel": "for the kernel",
}
_DEFAULT = "the default config"
_MOST_LEAVES_SHOWN = 6
# The least share that is not rounded to 100%.
_OVER_THE_ROOFLINE = 1.005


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
        which = f" of {listed(contents.spaces, 'or')}" if contents.has_named_spaces else ""
        yield Text(f"You have no search{which} in this report.", "answer")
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
    most = _trials_of_each([len(x.trials) if isinstance(x, Review) else x.count for x in shown])
    for each in shown:
        if isinstance(each, Review):
            yield _card(each, contents, most)
        else:
            yield _Card(each.stored.space, each.fold(most), each.answer)


def _trials_of_each(counts: Sequence[int]) -> int:
    """The most trials that one search may show, so that all fit on the page."""
    most = _MOST_TRIALS
    while most > _LEAST_TRIALS and sum(min(count, most) for count in counts) > _PAGE_TRIALS:
        most -= _LEAST_TRIALS
    return most


# The card of one search


def _card(review: Review, contents: Contents, most: int) -> _Card:
    search, best, survey = review.search, review.best, Survey(review.trials, most)
    first = review.tally.first
    names = parameter_order(review, [trial.config for trial in (first, best) if trial])
    blocks: list[Block] = []
    if best:
        gist, answer = _outcome(review)
        kept = [trial for _, trial in survey.shown()[0]]
        blocks.append(Text(what_matters.sentences(review, kept)))
        blocks.append(Figures(list(_figures(review, survey, contents))))
        blocks += _winner(review, survey, names)
        blocks += [*failures.fold(survey), *trials.launches(review), *trials.phases(review, survey)]
        if survey.count > 1:
            blocks.append(Fold("Time by parameter", [ColumnPlots()]))
    else:
        gist = "no config worked"
        why = failures.causes(survey) if survey.by_cause else "none was verified"
        answer = f"found no config that works: {why}."
        blocks += failures.fold(survey, is_open=True)
    if survey.count:
        blocks.append(trials.table(survey, names, best))
    if not search.foreign and (shown := best or first):
        title_of_source = "Source of the winner" if best else "Source of the first trial"
        blocks.append(trials.source(title_of_source, review, shown))
    stated = conditions(
        search.size, search.objective, None if search.foreign else search.fingerprint
    )
    blocks.append(Fold("Device and conditions", [Text(f"{label(search)}. {stated}.")]))
    title = f"{review.title} on {contents.names[search.chip]}"
    if _is_of_an_earlier_source(review, contents):
        title += ", with an earlier source"
    own = anchor("search", search.space, *identity(search))
    return _Card(search.space, Fold(title, blocks, gist, own, origin(search)), answer, bool(best))


def _is_of_an_earlier_source(review: Review, contents: Contents) -> bool:
    """Without the space at hand, the user's latest search is taken for today's source."""
    search = review.search
    if search.foreign or search.starter:
        return False
    if review.space:
        return not review.is_current
    own = (each.search for each in contents.reviews if each.search.space == search.space)
    return next(own).fingerprint != search.fingerprint


def _outcome(review: Review) -> tuple[str, str]:
    """Returns a few words on the winner, and the end of a sentence."""
    objective, ms = review.search.objective, milliseconds(review.winner.ms())
    time = f"{ms} {_PER[timed(objective)]}"
    goal, metrics = deciding_metric(objective), review.winner.metrics
    if goal in metrics:
        own = joules(metrics[goal]) if goal == ENERGY_J else figures({goal: metrics[goal]})
        return f"{time}, {own}", f"reached {time} with {own}."
    if not (pair := review.against_baseline()):
        return time, f"reached {time} as the best of {counted(len(review.trials), 'trial')}."
    winner, baseline = pair
    if not baseline.right:
        return time, f"reached {time}. The untuned kernel {CAUSES[baseline.status]}."
    if gain := sure_gain(winner, baseline):
        return f"{time}, {gain}", f"reached {time}, {gain} than the untuned kernel."
    if winner.config == baseline.config and len(review.trials) == 1:
        return f"{time}, untuned", f"timed only the untuned kernel: {time}."
    if winner.config == baseline.config:
        return f"{time}, no gain", f"found nothing that clearly beats the untuned kernel's {ms}."
    noise = f"within noise of the untuned kernel's {milliseconds(baseline.ms())}"
    return f"{time}, within noise", f"reached {time}, which is {noise}."


def _winner(review: Review, survey: Survey, names: Sequence[str]) -> Iterator[Block]:
    config = review.winner.config
    if notes := _notes(review):
        yield Text(notes, "aside")
    row: list[Block] = [
        Settings("Winner", {name: config[name] for name in names if name in config})
    ]
    # Another tuner's file may hold all configs in order, which is no search.
    if survey.count > 1 and survey.steps and not review.search.foreign:
        row.append(trials.progress(review, survey))
    yield Row([*row, *trials.time_against_energy(review)])


def _notes(review: Review) -> str:
    """What a reader should know before trusting the winner's figures."""
    best, search = review.winner, review.search
    notes = [kernel_note(review.own_kernel.source)]
    notes.append(retiming_note(best.ms(), review.retimed_ms))
    if review.space and not review.is_current and not search.foreign:
        notes.append(f"This search ran another version of {search.space} than today's.")
    if not (search.starter or search.foreign or best.won_run_off):
        notes.append("No run-off has confirmed this winner, so it is only the fastest trial.")
    if (direct := search.direct()) and direct.ms() < _WORTH_SAYING * best.ms():
        notes.append(
            f"If the loaded function makes the arrays, with tuned.empty(), the call takes "
            f"{milliseconds(direct.ms())} with {describe(host_part(direct.config))}."
        )
    return " ".join(filter(None, notes))


def _figures(review: Review, survey: Survey, contents: Contents) -> Iterator[Figure]:
    best, kernel, objective = review.winner, review.own_kernel, review.search.objective
    interval = " to ".join(map(number, best.interval_ms or ()))
    if best.energy_j:
        yield Figure(joules(best.energy_j), f"a call, at {number(best.metrics.get(WATTS, 0))} W")
    for name, value in best.metrics.items():
        if name not in (ENERGY_J, WATTS):
            yield Figure(f"{value:.4g}", name)
    what = in_words(timed(objective))
    yield Figure(milliseconds(best.ms()), f"{what}, 95% interval {interval}" if interval else what)
    if (pair := review.against_baseline()) and pair[1].right:
        winner, baseline = pair
        untuned = f"the untuned kernel's {milliseconds(baseline.ms())}"
        if gain := sure_gain(winner, baseline):
            yield Figure(gain, f"than {untuned}")
        elif winner.config == baseline.config:
            yield Figure("No gain", "the untuned kernel won" if survey.count > 1 else "yet")
        else:
            yield Figure("Within noise", f"of {untuned}")
    rates = [(kernel.gflops, "GFLOP/s"), (kernel.gbs, "GB/s")]
    speeds = ", ".join(f"{number(rate)} {unit}" for rate, unit in rates if rate)
    if not is_resident(objective) or speeds:
        yield Figure(milliseconds(kernel.ms), ": ".join(filter(None, ["kernel", speeds])))
    failed = sum(group.count for group in survey.by_cause.values())
    yield Figure(f"{survey.count:,}", f"tried, {f'{failed:,}' if failed else 'none'} failed")
    if kernel.roof and (share := kernel.roofline_share):
        reason = _why_over_the_roofline(review, contents) if share >= _OVER_THE_ROOFLINE else ""
        what = f"of the roofline, set by {kernel.roof.limit}"
        if not kernel.gflops:
            what = "of the memory bandwidth (its flops are not known)"
        yield Figure(percent(share), what, reason)


def _why_over_the_roofline(review: Review, contents: Contents) -> str:
    search, roof = review.search, review.own_kernel.roof
    device, traffic = search.device.as_device(search.driver), search.traffic or 0
    if roof and roof.limit != "memory":
        reason = (
            "A kernel exceeds it if it needs fewer operations than were counted, or uses faster "
            "units than plain multiply-adds, such as matrix units."
        )
    elif device and traffic <= device.cache:
        reason = (
            f"This is over 100% because the kernel's {number(traffic / 1e6)} MB of data fit in the "
            "device's cache. The roofline holds for arrays that do not."
        )
    else:
        reason = (
            "A kernel exceeds it if a part of its data stays in a cache, or if it writes with "
            "streaming stores."
        )
    is_probed_here = any(x.chip == search.chip and not x.starter for x in contents.probes)
    if not (search.starter or is_probed_here):
        reason += " Also, the roofline comes from another machine or driver. Run cltune probe here."
    return reason


# The card of a range search: its speed over size, and which config serves where


class _Served(NamedTuple):
    review: Review
    # The name of the config that the rule picks at that size, and its trial if it was timed there.
    name: str
    trial: Trial | None


class _RangeCard:
    def __init__(self, stored: StoredRule, contents: Contents) -> None:
        self.stored, self._rule = stored, stored.rule
        self._device, self._bounds = contents.names[stored.chip], from_text(stored.rule.sizes)
        self._dims = [name for name, (low, high) in self._bounds.items() if low < high]
        # The searches of the range's single sizes. A search with a run-off gets its own card.
        self.reviews = [r for r in contents.reviews if self._holds(r) and not r.run_offs]
        self.count = sum(len(review.trials) for review in self.reviews)

    def _holds(self, review: Review) -> bool:
        search, stored = review.search, self.stored
        own = (search.space, search.fingerprint, search.chip, search.size.dtype, search.objective)
        wanted = (stored.space, stored.fingerprint, stored.chip, stored.dtype, stored.objective)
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
        configs = counted(len(self._rule.configs), "config")
        found = f"found a rule that picks from {configs} by the size"
        if self._rule.share is None:
            return f"{found}. Too few sizes were measured to tell its speed at others."
        return (
            f"{found}. At sizes that it was not fitted to, it reaches {percent(self._rule.share)} "
            "of the speed of that size's own winner."
        )

    def fold(self, most: int) -> Fold:
        stored, rule = self.stored, self._rule
        own = anchor("range", stored.space, *rule_identity(stored)[1:])
        leaves = [*self._leaves(rule.tree, {})]
        where: Block = table("The rule", [["sizes", "served by"], *leaves], labels=2)
        if len(leaves) > _MOST_LEAVES_SHOWN:
            where = Fold("Which config serves where", [where], counted(len(leaves), "case"))
        blocks: list[Block] = [Row([*self._plots()]), where, self._configs()]
        survey = Survey(self._trials(), most)
        blocks += failures.fold(survey)
        if self._served:
            blocks.append(Fold("Sizes", [self._sizes()], counted(len(self._served), "size")))
            names = [*self._dims, *parameter_order(self.reviews[0], self._rule.configs)]
            blocks.append(trials.table(survey, names, None))
        # Each config is shown at the largest size for which its source is at hand.
        examples: dict[str, tuple[Review, Trial]] = {}
        for review, name, trial in reversed(self._served):
            if trial and not (name in examples and examples[name][0].source(examples[name][1])):
                examples[name] = review, trial
        for name, (review, trial) in sorted(examples.items()):
            title = f"Source of {name} at {review.search.size.text}"
            blocks.append(trials.source(title, review, trial))
        stated = f"objective {stored.objective}, template {stored.fingerprint}"
        facts = Text(f"{label(stored)}. {rule.sizes} {stored.dtype}, {stated}.")
        blocks.append(Fold("Device and conditions", [facts]))
        share = f", {percent(rule.share)} of each size's best" if rule.share else ""
        gist = f"{counted(len(rule.configs), 'config')} for {in_words(stored.objective)}{share}"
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
            if not trial or trial.ms() > NOISE * review.winner.ms()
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

    def _sizes(self) -> Data:
        names = sorted({each.name for each in self._served})
        times = ("its time, ms", "best time, ms", "% of the best speed")
        columns = [*map(Column, self._dims), Column("served by", names), *map(Column, times)]
        rows = []
        for review, name, trial in self._served:
            values, best = self._size(review).values, review.winner.ms()
            ms = trial.ms() if trial else None
            cells = [ms, best, round(100 * best / ms) if ms else None]
            rows.append([*(values[x] for x in self._dims), names.index(name), *map(rounded, cells)])
        return Data(columns, rows)

    def _trials(self) -> Iterator[Trial]:
        """The dimensions count as parameters, so that the table can be filtered by them."""
        for review in self.reviews:
            size = {name: self._size(review).values[name] for name in self._dims}
            yield from (replace(trial, config={**size, **trial.config}) for trial in review.trials)


def _leaf_name(leaf: Tree) -> str:
    is_default = leaf.get("default") or not leaf["configs"]
    return _DEFAULT if is_default else f"config {leaf['configs'][0] + 1}"


def _interval(product: str, over: float, at_most: float) -> str:
    if math.isinf(at_most):
        return f"{product} > {over:,}"
    if math.isinf(over):
        return f"{product} ≤ {at_most:,}"
    return f"{over:,} < {product} ≤ {at_most:,}"
