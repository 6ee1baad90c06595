"""Fits a decision tree from size to config to a table of measured speeds.

A tree on the measured sizes alone would follow their noise. So a Gaussian process first predicts
each config's speed at many more sizes, and the tree is fitted to those.

A space's default can follow the size more closely than a tree does. So the tree keeps the default
wherever its own config is not clearly faster.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tuner.space.domain import Floats
from tuner.space.rule import Rule, Tree
from tuner.space.size import Size
from tuner.trial import Config

Indices = NDArray[np.intp]

_MOST_CONFIGS = 20
_MOST_DEPTH = 12
# A config that cannot run at a size counts as this share.
_LEAST_SHARE = 0.05
# A split or another config must gain this much log speed, for one size of average weight.
# A rule for a list of sizes need not hold between them, so it follows smaller gains.
_LEAST_GAIN = 0.15
# A leaf also lists the next best configs, for a size or a device that cannot run the first.
_RANKED = 3
_FOLDS = 8
# The model that predicts between measured sizes: its length scale in log size, and its noise.
# Unlike the sampler's, it is rough, because speed jumps with the size, and it is not fitted.
_SMOOTHNESS, _NOISE = 8.0, 0.01
# The log speed that a config loses for each unit of log size beyond its own timings.
_DOUBT, _LEAST_TIMINGS = 0.1, 3
# The tree's loss grows with this power of a slowdown, so that it leaves no slow corner.
_STEEPNESS, _MOST_SLOWDOWN = 3, 4
# How far apart two values of a choice are for that model, such as two layouts.
_CHOICE = 4.0
# The log speed by which a config must beat the default. A fixed config can be much slower than
# predicted at a size that was not measured.
_MARGIN = 0.03
# Beyond this log distance from all measured sizes, that margin grows by so much for each unit. So a
# short search leaves the default in the parts of its range that it never saw.
_TRUSTED_DISTANCE, _MARGIN_FOR_DISTANCE = 1.0, 0.2
# The levels of splits that may be added to a leaf, to choose between its config and the default.
_DEFAULT_DEPTH = 2


@dataclass(frozen=True)
class SpeedTable:
    sizes: Sequence[Size]
    configs: Sequence[Config]
    # For each size and config, the share of the best speed that is known at that size. It is 0
    # for a config that cannot run there, and NaN for one that was not timed there.
    shares: Floats
    weights: Floats
    # For each config, the sizes at which it won. Empty for a default, which was known before.
    origins: Sequence[set[Size]]
    # Sizes of the range that were not measured. Empty if only the measured ones matter.
    between: Sequence[Size] = ()
    # For each size, the share of the space's default there. None if a rule may not use it.
    default_shares: Floats | None = None

    def scores(self, shares: Floats) -> Floats:
        """The logarithm makes one very slow size count for more than many slightly slow ones."""
        logs = np.log(np.fmax(shares, _LEAST_SHARE))
        return np.asarray(logs * (self.weights / self.weights.mean())[:, None])


def covering(scores: Floats, most: int, least_gain: float) -> list[int]:
    """Picks columns one by one, each for what it adds to the best scores so far."""
    picked = [int(scores.sum(0).argmax())]
    while len(picked) < most:
        gains = np.maximum(scores - scores[:, picked].max(1, keepdims=True), 0).sum(0)
        if gains.max() < least_gain:
            break
        picked.append(int(gains.argmax()))
    return picked


def fit(table: SpeedTable, sizes: str, share: float | None) -> Rule:
    rows, columns = np.arange(len(table.sizes)), np.arange(len(table.configs))
    tree = _tree(table, rows, columns)
    leaves = list(_leaves(tree))
    used = list(dict.fromkeys(leaf["configs"][0] for leaf in leaves))
    for leaf in leaves:
        leaf["configs"] = [used.index(each) for each in leaf["configs"] if each in used][:_RANKED]
    return Rule(sizes, [table.configs[column] for column in used], tree, share)


def held_out_shares(table: SpeedTable, searched: Sequence[Size]) -> dict[Size, float]:
    """For each size, the share that a rule reaches which knows nothing of that size."""
    shares: dict[Size, float] = {}
    tested = [table.sizes.index(size) for size in searched if size in table.sizes]
    for fold in filter(None, (tested[start::_FOLDS] for start in range(_FOLDS))):
        rows = np.delete(np.arange(len(table.sizes)), fold)
        held_out = {table.sizes[row] for row in fold}
        columns = np.flatnonzero(
            [not origins or not origins <= held_out for origins in table.origins]
        )
        if len(rows) > 1 and len(columns):
            rule = Rule("", table.configs, _tree(table, rows, columns))
            shares |= reached(table, rule, fold)
    return shares


def reached(table: SpeedTable, rule: Rule, rows: Iterable[int]) -> dict[Size, float]:
    """The share of the config that the rule picks. Sizes at which it was not timed are left out."""

    def share(row: int) -> float:
        default = table.default_shares
        if default is not None and default[row] != 0 and rule.leaf(table.sizes[row]).get("default"):
            return float(default[row])
        return _pick(table, rule, row)[1]

    shares = {table.sizes[row]: share(row) for row in rows}
    return {size: max(x, _LEAST_SHARE) for size, x in shares.items() if not math.isnan(x)}


def untimed_picks(table: SpeedTable, rule: Rule) -> list[tuple[Size, Config]]:
    """The measured sizes at which the rule's config is only predicted to be fast."""
    picks = {size: _pick(table, rule, row) for row, size in enumerate(table.sizes)}
    return [(size, config) for size, (config, share) in picks.items() if math.isnan(share)]


def _pick(table: SpeedTable, rule: Rule, row: int) -> tuple[Config, float]:
    """The first config of the leaf that can run at the size, with its share."""
    choices = rule.choices(table.sizes[row])[:_RANKED]
    listed = [(each, float(table.shares[row, table.configs.index(each)])) for each in choices]
    return next((pair for pair in listed if pair[1] != 0), listed[0])


def _tree(table: SpeedTable, rows: Indices, columns: Indices) -> dict[str, Any]:
    known, shares = [table.sizes[row].values for row in rows], table.shares[:, columns]
    if table.default_shares is not None:
        shares = np.column_stack([shares, table.default_shares])
    sizes, scores = known + [size.values for size in table.between], table.scores(shares)[rows]
    if table.between:
        points = _points(sizes)
        distances = np.linalg.norm(points[:, None] - points[: len(known)], axis=2)
        scores = _predicted(distances, scores, ~np.isnan(shares[rows]))
        unknown = np.maximum(distances.min(1) - _TRUSTED_DISTANCE, 0)
        scores[:, len(columns) :] += (_MARGIN + _MARGIN_FOR_DISTANCE * unknown)[:, None]
        slowdown = np.exp(scores.max(1, keepdims=True) - scores).clip(max=_MOST_SLOWDOWN)
        scores = (1 - slowdown**_STEEPNESS) / _STEEPNESS
    least_gain = _LEAST_GAIN * len(sizes) / len(known) if table.between else _LEAST_GAIN / 3
    kept = covering(scores[:, : len(columns)], _MOST_CONFIGS, least_gain)
    grower = _Grower(scores[:, kept], _products(sizes), columns[kept].tolist(), least_gain)
    everywhere = np.arange(len(sizes))
    tree = grower.grow(everywhere, _MOST_DEPTH)
    if table.default_shares is None:
        return tree
    return grower.with_default(tree, everywhere, scores[:, -1])


def _predicted(distances: Floats, scores: Floats, timed: NDArray[np.bool_]) -> Floats:
    """The scores at all sizes, from the distance of each to the measured ones."""
    likeness, nearest = np.exp(-distances / _SMOOTHNESS), distances.min(1)
    predicted = np.full((len(distances), scores.shape[1]), math.log(_LEAST_SHARE))
    for column in np.flatnonzero(timed.sum(0) >= min(_LEAST_TIMINGS, len(scores))):
        rows = np.flatnonzero(timed[:, column])
        own, gram = scores[rows, column], likeness[np.ix_(rows, rows)] + _NOISE * np.eye(len(rows))
        guess = own.mean() + likeness[:, rows] @ np.linalg.solve(gram, own - own.mean())
        # A config is trusted less where only others were timed.
        predicted[:, column] = guess - _DOUBT * (distances[:, rows].min(1) - nearest)
    return predicted


def _points(sizes: Sequence[Mapping[str, int]]) -> Floats:
    values = np.array([[size[name] for name in sizes[0]] for size in sizes], float)
    return np.asarray(np.where(values.min(0) > 0, np.log(values.clip(1)), _CHOICE * values))


def _products(sizes: Sequence[Mapping[str, int]]) -> dict[tuple[str, ...], Floats]:
    """The tree may ask about a dimension, a product of two, or the product of all."""
    varying = [name for name in sizes[0] if len({size[name] for size in sizes}) > 1]
    lengths = [name for name in varying if min(size[name] for size in sizes) > 0]
    groups = [*combinations(varying, 1), *combinations(lengths, 2), tuple(lengths)]
    return {
        group: np.array([math.prod(size[name] for name in group) for size in sizes], float)
        for group in groups
        if group
    }


class _Split(NamedTuple):
    # The summed scores of the best config on either side.
    total: float
    # The dimensions whose product is compared with the limit.
    group: tuple[str, ...]
    limit: int


@dataclass(frozen=True)
class _Grower:
    scores: Floats
    products: Mapping[tuple[str, ...], Floats]
    columns: Sequence[int]
    least_gain: float

    def grow(self, rows: Indices, depth: int) -> dict[str, Any]:
        totals = self.scores[rows].sum(0)
        leaf = {"configs": [self.columns[index] for index in np.argsort(-totals, kind="stable")]}
        splits = [split for group in self.products for split in self._splits(rows, group)]
        if not (depth and splits):
            return leaf

        def after_another(split: _Split) -> float:
            """A good boundary often pays only with a second one, so look one level further."""
            return sum(map(self._best_total, self._sides(rows, split.group, split.limit)))

        best = max(splits, key=lambda split: split.total * 0.2 + after_another(split))
        if max(best.total, after_another(best) - self.least_gain) < totals.max() + self.least_gain:
            return leaf
        sides = self._sides(rows, best.group, best.limit)
        then, otherwise = (self.grow(side, depth - 1) for side in sides)
        are_leaves = "configs" in then and "configs" in otherwise
        if are_leaves and then["configs"][0] == otherwise["configs"][0]:
            return leaf
        return {"product": list(best.group), "at_most": best.limit, "then": then, "else": otherwise}

    def with_default(self, node: dict[str, Any], rows: Indices, default: Floats) -> dict[str, Any]:
        """Marks the parts of each leaf in which the default has the better scores."""
        if "configs" not in node:
            sides = self._sides(rows, tuple(node["product"]), node["at_most"])
            return node | {
                name: self.with_default(node[name], side, default)
                for name, side in zip(("then", "else"), sides, strict=True)
            }
        own = self.scores[:, self.columns.index(node["configs"][0])]
        contest = replace(self, scores=np.column_stack([own, default]), columns=[0, 1])
        parts = contest.grow(rows, _DEFAULT_DEPTH)
        for leaf in _leaves(parts):
            leaf |= (node | {"default": True}) if leaf["configs"][0] else node
        return parts

    def _sides(self, rows: Indices, group: tuple[str, ...], limit: int) -> list[Indices]:
        small = self.products[group][rows] <= limit
        return [rows[small], rows[~small]]

    def _best_total(self, rows: Indices) -> float:
        splits = (split.total for group in self.products for split in self._splits(rows, group)[:1])
        return max([float(self.scores[rows].sum(0).max()), *(x - self.least_gain for x in splits)])

    def _splits(self, rows: Indices, group: tuple[str, ...]) -> list[_Split]:
        """The best two boundaries in the product of these dimensions."""
        order = rows[np.argsort(self.products[group][rows], kind="stable")]
        values, sums = self.products[group][order], self.scores[order].cumsum(0)
        below, above = sums[:-1], sums[-1] - sums[:-1]
        totals = below.max(1, initial=-np.inf) + above.max(1, initial=-np.inf)
        places = np.flatnonzero(values[:-1] < values[1:])
        return [
            _Split(float(totals[at]), group, _between(int(values[at]), int(values[at + 1])))
            for at in places[np.argsort(-totals[places], kind="stable")[:2]]
        ]


def _between(low: int, high: int) -> int:
    """A limit near the geometric mean. It is a power of two where one is as good."""
    if low < 1:
        return low
    middle = math.isqrt(low * high)
    power = 1 << round(math.log2(middle))
    return power if low <= power < high else min(middle, high - 1)


def _leaves(node: Tree) -> Iterator[Any]:
    if "configs" in node:
        yield node
    else:
        yield from _leaves(node["then"])
        yield from _leaves(node["else"])
