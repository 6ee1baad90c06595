"""The first question: what did my searches find?"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tuner.objective import deciding_metric, is_resident, timed
from tuner.reporting.building import parameter_order
from tuner.reporting.commands import Suggestion
from tuner.reporting.comparison import kernel_note, retiming_note
from tuner.reporting.page import ranges, trials
from tuner.reporting.page.blocks import (
    Block,
    ColumnPlots,
    Figure,
    Figures,
    Fold,
    Question,
    Row,
    Settings,
    Text,
    anchor,
)
from tuner.reporting.page.contents import Contents, identity, origin
from tuner.reporting.record import Record
from tuner.store.selection import conditions, label
from tuner.text import counted, figures, joules, milliseconds, number, percent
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


@dataclass(frozen=True)
class _Card:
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
    return f"{count:,} search{'es' * (count != 1)}"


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
        command = contents.commands.line("search", "--space", next(runnable, "add"))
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
    found = [ranges.Range(rule, contents) for rule in contents.rules]
    range_of = {record: each for each in found[::-1] for record in each.records}
    searched = (
        range_of.get(record, record) for record in contents.records if record.trials or record.best
    )
    shown = [*dict.fromkeys([*searched, *found])]
    most = _trials_of_each([len(each.trials) for each in shown])
    for each in shown:
        if isinstance(each, Record):
            yield _card(each, contents.names[each.search.model], most)
        else:
            yield _Card(each.stored.space, each.fold(most), each.answer)


def _trials_of_each(counts: Sequence[int]) -> int:
    """The most trials that one search may show, so that all fit on the page."""
    most = _MOST_TRIALS
    while most > _LEAST_TRIALS and sum(min(count, most) for count in counts) > _PAGE_TRIALS:
        most -= _LEAST_TRIALS
    return most


def _card(record: Record, device: str, most: int) -> _Card:
    search, best = record.search, record.best
    own = anchor("search", search.space, *identity(search))
    title = f"{record.title} on {device}"
    names = parameter_order(record, [trial.config for trial in [*record.trials[:1], best] if trial])
    blocks: list[Block] = []
    if best:
        pair = record.against_baseline()
        gist, answer = _outcome(record, pair)
        blocks += _winner(record, pair, names)
    else:
        gist = "no config worked"
        answer = f"found no config that works: {trials.causes(record.trials)}."
    blocks += trials.failures(record.trials, is_open=not best)
    if best:
        blocks += trials.phases(record)
        if len(record.trials) > 1:
            blocks.append(Fold("Time by parameter", [ColumnPlots(f"{own}-trials")]))
    if record.trials:
        table = trials.table(f"{own}-trials", record.trials, names, best, most)
        blocks.append(Fold("Trials", list(table), counted(len(record.trials), "trial")))
    if not search.foreign and (shown := best or next(iter(record.trials), None)):
        title_of_source = "Source of the winner" if best else "Source of the first trial"
        blocks.append(trials.source(title_of_source, record, shown))
    stated = conditions(
        search.size, search.objective, None if search.foreign else search.fingerprint
    )
    blocks.append(Text(f"{label(search)}. {stated}.", "aside"))
    fold = Fold(title, blocks, f"{search.objective}: {gist}", own, origin(search))
    return _Card(search.space, fold, answer, bool(best))


def _outcome(record: Record, pair: tuple[Trial, Trial] | None) -> tuple[str, str]:
    """Returns a few words on the winner, and the end of a sentence."""
    time = milliseconds(record.winner.ms())
    what = {"kernel": "kernel", "stream": "frame"}.get(timed(record.search.objective), "call")
    found = f"found a {what} of {time}"
    goal, metrics = deciding_metric(record.search.objective), record.winner.metrics
    if goal in metrics:
        own = joules(metrics[goal]) if goal == ENERGY_J else figures({goal: metrics[goal]})
        return f"{own}, {time}", f"{found} with {own}."
    if pair is None:
        return time, f"{found} as the best of {counted(len(record.trials), 'trial')}."
    winner, baseline = pair
    if not baseline.right:
        return time, f"{found}. The baseline failed ({baseline.status})."
    if not beats(winner, baseline):
        return f"{time}, no gain", f"{found}, and nothing that beats the baseline."
    gain = f"{baseline.ms() / winner.ms():.2f}×"
    return f"{time}, {gain} the baseline", f"{found}, which is {gain} as fast as the baseline."


def _winner(
    record: Record, pair: tuple[Trial, Trial] | None, names: Sequence[str]
) -> Iterator[Block]:
    best, search = record.winner, record.search
    yield Figures(list(_figures(record, pair)))
    notes = [kernel_note(record.own_kernel.source)]
    if (record.own_kernel.roofline_share or 0) > 1:
        notes.append("Caches and streaming stores can exceed the roofline.")
    notes.append(retiming_note(best.ms(), record.retimed_ms))
    if record.space and not record.is_current and not search.foreign:
        notes.append(f"This search ran another version of {search.space} than today's.")
    if not (search.starter or search.foreign or best.won_run_off):
        notes.append("No run-off has confirmed this winner, so it is only the fastest trial.")
    if (direct := search.direct()) and direct.ms() < _WORTH_SAYING * best.ms():
        notes.append(
            f"On arrays from tuned.empty(), the call takes {milliseconds(direct.ms())} with "
            f"{describe(host_part(direct.config))}."
        )
    row: list[Block] = [
        Settings("Winner", {name: best.config[name] for name in names if name in best.config})
    ]
    # Another tuner's file may hold all configs in order, which is no search.
    if len(record.trials) > 1 and not search.foreign and any(t.right for t in record.trials):
        row.append(trials.progress(record))
    row += trials.time_against_energy(record)
    if any(notes):
        yield Text(" ".join(filter(None, notes)), "aside")
    yield Row(row)


def _figures(record: Record, pair: tuple[Trial, Trial] | None) -> Iterator[Figure]:
    best, kernel, objective = record.winner, record.own_kernel, record.search.objective
    interval = " to ".join(map(number, best.interval_ms or ()))
    if best.energy_j:
        yield Figure(joules(best.energy_j), f"a call, at {number(best.metrics.get(WATTS, 0))} W")
    for name in (name for name in best.metrics if name not in (ENERGY_J, WATTS)):
        yield Figure(f"{best.metrics[name]:.4g}", name)
    what = timed(objective) + f", 95% interval {interval}" * bool(interval)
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
    failed = sum(not trial.right for trial in record.trials)
    yield Figure(f"{len(record.trials):,}", f"trials, {f'{failed:,}' if failed else 'none'} failed")
