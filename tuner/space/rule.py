"""A rule from size to config: a decision tree as plain data."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuner.space.size import Size, gap
from tuner.space.size_range import from_text
from tuner.trial import Config

# A leaf is {"configs": [2, 0]}, and may also have "default": true. Any other node is
# {"product": ["m", "n"], "at_most": 4096, "then": NODE, "else": NODE}.
Tree = Mapping[str, Any]

_MOST_DEPTH = 32


@dataclass(frozen=True)
class Rule:
    """Chooses a config for each size of a range. A range search makes it.

    Where a leaf of the tree has a true `"default"`, the space's default config goes first.

    Attributes:
        sizes: The range that it was fitted to, such as `"m=1..4096,n=64"`.
        configs: The few configs that it chooses from.
        tree: A decision tree of dicts. Each leaf lists indices into `configs`, the best first.
        share: The share of each size's own best speed that it reached on held-out sizes, or `None`.
    """

    sizes: str
    configs: Sequence[Config]
    tree: Tree
    share: float | None = None

    @property
    def width(self) -> float:
        """How wide its range is, on a log scale."""
        return sum(gap(*ends) for ends in from_text(self.sizes).values())

    def leaf(self, size: Size) -> Tree:
        node, values = self.tree, size.values
        while "configs" not in node:
            product = math.prod(values[name] for name in node["product"])
            node = node["then" if product <= node["at_most"] else "else"]
        return node

    def choices(self, size: Size, default: Config | None = None) -> list[Config]:
        """The configs for a size, the best first. `default` is the space's default at that size."""
        leaf = self.leaf(size)
        listed = [self.configs[index] for index in leaf["configs"]]
        return [default, *listed] if default and leaf.get("default") else listed

    def nearest(self, size: Size) -> Size | None:
        """The size of the range that is nearest to `size`. None if their dimensions differ."""
        bounds, values = from_text(self.sizes), size.values
        if not size.is_comparable({name: low for name, (low, _) in bounds.items()}):
            return None
        clamped = {name: min(max(values[name], low), high) for name, (low, high) in bounds.items()}
        return size.changed({**size.defaults, **clamped})

    def lines(self) -> Iterator[str]:
        """The tree as text. Configs are numbered from 1."""
        return _lines(self.tree, "")

    def check(self) -> None:
        """Raises for a damaged rule. One from a file may have been edited."""
        bounds = from_text(self.sizes)
        plain = (isinstance(v, bool | int | float | str) for c in self.configs for v in c.values())
        if not (
            self.sizes.isprintable()
            and all(low <= high for low, high in bounds.values())
            and all(plain)
            and (self.share is None or 0 <= self.share <= 1)
            and self._is_sound(self.tree, bounds, _MOST_DEPTH)
        ):
            raise ValueError(f"the rule for {json.dumps(self.sizes)} is damaged")

    def _is_sound(self, node: Tree, names: Mapping[str, Any], depth: int) -> bool:
        if "configs" in node:
            indices = range(len(self.configs))
            known = (type(index) is int and index in indices for index in node["configs"])
            return all(known) and type(node.get("default", False)) is bool
        return (
            depth > 0
            and all(name in names for name in node["product"])
            and type(node["at_most"]) is int
            and all(self._is_sound(node[side], names, depth - 1) for side in ("then", "else"))
        )


def _lines(node: Tree, indent: str, word: str = "if") -> Iterator[str]:
    if "configs" in node:
        default = "default, or " if node.get("default") else ""
        yield f"{indent}{default}config {node['configs'][0] + 1}"
        return
    question = f"{word} {'*'.join(node['product'])} <= {node['at_most']}"
    for head, branch in ((question, node["then"]), ("else", node["else"])):
        if "configs" in branch:
            yield f"{indent}{head}: {next(_lines(branch, ''))}"
        elif head == "else":
            yield from _lines(branch, indent, "elif")
        else:
            yield f"{indent}{head}:"
            yield from _lines(branch, indent + "  ")
