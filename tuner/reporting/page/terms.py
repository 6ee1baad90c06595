"""Explains each of cltune's own terms under the block in which a reader first meets it."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rich.table import Table

from tuner.reporting.comparison import Suggestion
from tuner.reporting.page.blocks import Block, Code, ColumnPlots, Data, Fold, HeatMap, Row, Terms
from tuner.trial import STRATEGY_MEANINGS

# A meaning uses only terms that stand above it.
_MEANINGS = {
    "call": "moving the inputs to the device, running the kernel, and getting the outputs back",
    "config": "one value for each tunable parameter",
    "trial": "one config, checked and timed",
    "winner": "the best config that a search found",
    "run-off": "the end of a search, in which its best configs are timed in turns",
    "space": "a kernel with its tunable parameters",
    "objective": "what a search times, such as a whole call or only the kernel",
    "template": "a code for one version of the kernel's source",
    "probe": "small benchmarks of a device's memory and arithmetic, run by cltune probe",
    "roofline": "the speed that the device's memory and arithmetic allow, as its probe found them",
    "starter results": "results from other machines, which ship with cltune",
    "strategy": "a way to move an array between the host and the device",
    "memory_in": "the strategy for the inputs",
    "memory_out": "the strategy for the outputs",
    "chunks": "the pieces that a call is cut into, so that transfers and kernels overlap",
    **STRATEGY_MEANINGS,
    "zero-copy": "host and kernel share that memory, though your own array is first copied into it "
    "except under use_host and svm_system",
    "tuned.empty()": "makes an array that the device can reach without an extra copy, where "
    "tuned = tuner.load(...)",
    "aligned": "for an array from tuned.empty()",
    "slow": "a trial that was right, but too slow to be worth timing closely",
}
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
    return {_SPELLINGS.get(word, word) for word in words} & _MEANINGS.keys()


def _new_terms(text: str, known: set[str]) -> list[Terms]:
    new = _terms_in(text) - known
    for term in reversed(_MEANINGS):
        if term in new:
            # In a meaning, "copy" is a plain word.
            new |= _terms_in(_MEANINGS[term]) - known - STRATEGY_MEANINGS.keys()
    known |= new
    return [Terms({term: x for term, x in _MEANINGS.items() if term in new})] if new else []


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
