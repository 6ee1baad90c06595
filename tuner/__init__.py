"""cltune: tunes OpenCL kernels together with the way that data gets to them and back.

The names in `__all__` are the public interface. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tuner.errors import CltuneError, NotTunedError, RequestError

# Imported at once, so that `probe`, `report` and `search` are the functions, not the subpackages.
from tuner.probing.api import probe
from tuner.reporting.api import compare, report
from tuner.space.catalog import spaces
from tuner.space.declarations import Buffer, In, InOut, Launch, Local, Out, Split
from tuner.space.define import define
from tuner.space.plan import Image
from tuner.space.space import Space
from tuner.tuning.api import search, search_many, tune
from tuner.tuning.result import Interrupted

if TYPE_CHECKING:
    from tuner.codegen.export import export
    from tuner.formats.importing import import_
    from tuner.runtime.best import best
    from tuner.runtime.load import load
    from tuner.tuning.device_group import devices
    from tuner.tuning.replay import replay

__all__ = [
    "Buffer",
    "CltuneError",
    "Image",
    "In",
    "InOut",
    "Interrupted",
    "Launch",
    "Local",
    "NotTunedError",
    "Out",
    "RequestError",
    "Space",
    "Split",
    "best",
    "compare",
    "define",
    "devices",
    "export",
    "import_",
    "load",
    "probe",
    "replay",
    "report",
    "search",
    "search_many",
    "spaces",
    "tune",
]

_LAZY = {
    "best": "tuner.runtime.best",
    "devices": "tuner.tuning.device_group",
    "export": "tuner.codegen.export",
    "import_": "tuner.formats.importing",
    "load": "tuner.runtime.load",
    "replay": "tuner.tuning.replay",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return globals()[name]
