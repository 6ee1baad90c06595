"""Explains each of cltune's own terms under the block in which a reader first meets it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rich.table import Table

from tuner.reporting.comparison import Suggestion
from tuner.reporting.page.blocks import Block, Code, ColumnPlots, Data, Fold, HeatMap, Row, Terms
from tuner.terms import MEANINGS
from tuner.trial import STRATEGY_MEANINGS

_SPELLINGS = {
    "starter": "starter results",
    "strategies": "strategy",
    "probed": "probe",
    "piece": "chunks",
    "tuned.empty": "tuned.empty()",
}
_WORD = re.compile(r"(?<![\w-])(?:tuned\.empty|[a-z][\w-]*)")


def explained(blocks: Sequence[Block], known: set[str]) -> list[Block]:
    """Adds the explanations, and their terms to `known`."""
    result: list[Block] = []
    for block in blocks:
        if not isinstance(block, Fold):
            result += [block, *_new_terms(_text(block), known)]
            continue
        # A reader may never open a fold, so what it explains counts only inside it.
        inside = known if block.is_open else {*known}
        first = _new_terms(f"{block.badge} {block.title} {block.gist}", inside)
        result.append(replace(block, blocks=[*first, *explained(block.blocks, inside)]))
    return result


def _terms_in(text: str) -> set[str]:
    words = {*_WORD.findall(text.lower())}
    words |= {word.removesuffix("s") for word in words}
    return {_SPELLINGS.get(word, word) for word in words} & MEANINGS.keys()


def _new_terms(text: str, known: set[str]) -> list[Terms]:
    new = _terms_in(text) - known
    for term in reversed(MEANINGS):
        if term in new:
            # In a meaning, "copy" is a plain word.
            new |= _terms_in(MEANINGS[term]) - known - STRATEGY_MEANINGS.keys()
    known |= new
    return [Terms({term: x for term, x in MEANINGS.items() if term in new})] if new else []


def _text(block: Block) -> str:
    match block:
        case Code() | ColumnPlots():
            return ""
        case Suggestion():
            return block.text
        case HeatMap():
            return _text(block.table)
        case Row():
            return " ".join(map(_text, block.blocks))
        case Table():
            cells = (str(cell) for column in block.columns for cell in column.cells)
            return " ".join([str(block.title), str(block.caption), *cells])
        case Data():
            return repr(block.columns)
    return repr(block)
