"""The failed trials of a search: their causes, their messages, and what their configs share."""

from collections.abc import Iterator

from tuner.reporting.page.blocks import Block, Code, Fold, Text
from tuner.reporting.page.survey import Failures, Survey
from tuner.text import counted, listed
from tuner.trial import CAUSES, Trial, describe, value_order

_MOST_MESSAGES = 8
_MOST_VALUES = 4
# In a group, and in a row of the table of trials.
_LONGEST_MESSAGE, _LONGEST_NOTE = 2000, 600


def causes(survey: Survey) -> str:
    """As in "3 did not compile and 1 crashed"."""
    ranked = sorted(survey.by_cause.values(), key=lambda group: -group.count)
    return listed(f"{group.count:,} {CAUSES[group.first.status]}" for group in ranked)


def note(trial: Trial) -> str:
    """For the row of a failed trial."""
    message = _cut(trial.message, _LONGEST_NOTE) or "No message is stored."
    return f"It {CAUSES[trial.status]}. {message}"


def _cut(message: str, most: int) -> str:
    return message if len(message) <= most else f"{message[:most]} …"


def fold(survey: Survey, is_open: bool = False) -> Iterator[Fold]:
    if not survey.by_cause:
        return
    blocks: list[Block] = []
    for cause in sorted(survey.by_cause.values(), key=lambda group: -group.count):
        blocks += _of_a_cause(cause, survey)
    blocks.append(Text("Under Trials, the filter failed lists each with its own message.", "aside"))
    yield Fold("Failed configs", blocks, causes(survey), is_open=is_open)


def _of_a_cause(cause: Failures, survey: Survey) -> Iterator[Block]:
    status = cause.first.status
    groups = [group for (own, _), group in survey.by_message.items() if own == status]
    groups = sorted(groups, key=lambda group: -group.count)[:_MOST_MESSAGES]
    yield Text(f"{counted(cause.count, 'config')} {CAUSES[status]}{_shared(cause, survey)}", "lead")
    for group in groups:
        if group.count < cause.count:
            alike = "this message" if status == "wrong" or group.count == 1 else "such a message"
            yield Text(f"{group.count:,} of them with {alike}{_shared(group, survey)}")
        if group.first.message:
            yield Code(_cut(group.first.message, _LONGEST_MESSAGE), wraps=True)
    if rest := cause.count - sum(group.count for group in groups):
        yield Text(f"{rest:,} more {CAUSES[status]}, with other messages.", "aside")


def _shared(group: Failures, survey: Survey) -> str:
    """Ends a sentence on the group, and says what sets its configs apart from the others."""
    suspects, shared = [], {}
    for name, values in group.values.of.items():
        if len(values) <= _MOST_VALUES and survey.worked.lacks(name, values):
            suspects.append(f"{name}={listed(map(str, sorted(values, key=value_order)), 'or')}")
        elif len(values) == 1 and len(survey.tried(name)) > 1:
            shared[name] = group.first.config[name]
    if group.count == 1:
        config = f": {describe(group.first.config)}." if group.first.config else "."
        return (
            f"{config} No config that worked has {listed(suspects, 'or')}." if suspects else config
        )
    if not suspects:
        return f". All have {describe(shared)}." if shared else ". They share no one value."
    also = f" They also share {describe(shared)}." if shared else ""
    return f". All have {'; '.join(suspects)}, which no config that worked has.{also}"
