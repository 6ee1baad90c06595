"""The built-in spaces still take each size and config that 0.1.0 could have stored."""

import json

from common import FILES

import tuner

spaces = {space.name: space for space in tuner.spaces()}
for old in map(json.loads, (FILES / "spaces.jsonl").read_text().splitlines()):
    space = spaces[old["name"]]
    assert list(space.dims.items())[: len(old["dims"])] == list(old["dims"].items())
    assert space.dtypes[0] == old["dtypes"][0] and set(old["dtypes"]) <= set(space.dtypes)
    assert all(set(values) <= set(space.params[name]) for name, values in old["params"].items())
    assert space.description
