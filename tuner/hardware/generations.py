"""Tells a chip's generation from its architecture or its product name."""

import re
from functools import cache
from typing import NamedTuple


class Generation(NamedTuple):
    vendor: str
    name: str
    # Of its first products, which orders a vendor's several lines.
    year: int


# The first that fits counts, so the narrower patterns come first.
_PATTERNS = {
    ("NVIDIA", "Blackwell", 2024): r"blackwell|g?b[123]00|rtx 50[5-9]0",
    ("NVIDIA", "Hopper", 2023): r"hopper|g?h[128]00",
    ("NVIDIA", "Ada", 2022): r"ada|rtx 40[5-9]0|l40?s?",
    (
        "NVIDIA",
        "Ampere",
        2020,
    ): r"ampere|rtx 30[5-9]0|a(?:[18]00|[34]0|10g|[2456][05]00)|nvidia a\d+",
    ("NVIDIA", "Turing", 2018): r"turing|rtx 20[6-8]0|gtx 16\d0|titan rtx|rtx titan|quadro rtx|t4",
    ("NVIDIA", "Volta", 2017): r"volta|g?v100|titan v",
    ("NVIDIA", "Pascal", 2016): r"pascal|gtx 10[3-8]0|p100|titan xp|tesla p\d+",
    ("NVIDIA", "Maxwell", 2014): r"maxwell|gtx (?:9\d0|750|titan x)|tesla m\d+",
    ("NVIDIA", "Kepler", 2012): r"kepler|gtx (?:[67]\d0|titan)|k[248]0[cmx]?",
    ("AMD", "RDNA 4", 2025): r"gfx12\w\w|navi4\d|rx 90\d0",
    ("AMD", "CDNA 4", 2025): r"gfx950|mi35\dx",
    ("AMD", "CDNA 3", 2023): r"gfx94\d|mi3\d\d[ax]?",
    ("AMD", "RDNA 3", 2022): r"gfx11\w\w|navi3\d|phoenix\d?|strix\w*|(?:rx |w)7[5-9]00",
    ("AMD", "CDNA 2", 2021): r"gfx90a|mi2[15]0x?",
    ("AMD", "CDNA", 2020): r"gfx908|mi100",
    ("AMD", "RDNA 2", 2020): r"gfx103\w|navi2\d|vangogh|rembrandt|raphael\w*|(?:rx |w)6[3-9][05]0",
    ("AMD", "RDNA", 2019): r"gfx101\w|navi1\d|(?:rx |w)5[3-7]00",
    ("AMD", "GCN 5", 2017): r"gfx90\w|vega\d*|raven2?|picasso|renoir|cezanne|mi[56]0|radeon vii",
    ("AMD", "GCN 4", 2016): r"gfx803|polaris\d*|ellesmere|baffin|rx [45][5-9]0",
    ("AMD", "GCN 3", 2014): r"gfx8\w\w|fiji|tonga|carrizo|bristol|stoney",
    ("AMD", "GCN 2", 2013): r"gfx7\w\w|hawaii|bonaire|kaveri|kabini|spectre|spooky|kalindi|mullins",
    ("AMD", "GCN", 2012): r"gfx6\w\w|tahiti|pitcairn|capeverde|oland",
    ("AMD", "TeraScale 3", 2010): r"cayman|devastator|scrapper",
    ("AMD", "TeraScale 2", 2009): r"cypress|juniper|turks|beavercreek|winterpark|loveland",
    ("AMD", "Zen 5", 2024): r"znver5",
    ("AMD", "Zen 4", 2022): r"znver4",
    ("AMD", "Zen 3", 2020): r"znver3",
    ("AMD", "Zen 2", 2019): r"znver2",
    ("AMD", "Zen", 2017): r"znver1",
    ("Intel", "Xe2", 2024): r"arc(?:\(tm\))? b\d{3}",
    ("Intel", "Xe-HPG", 2022): r"arc(?:\(tm\))? a\d{3}m?",
    ("Intel", "Xe-LP", 2020): r"iris(?:\(r\))? xe|uhd graphics 7\d0",
    ("Intel", "Gen9", 2015): r"u?hd graphics [56]\d[05]",
}


@cache
def of(names: str) -> Generation | None:
    words = names.lower().replace("_", " ")
    fitting = (key for key, pattern in _PATTERNS.items() if re.search(rf"\b(?:{pattern})\b", words))
    return next((Generation(*key) for key in fitting), None)
