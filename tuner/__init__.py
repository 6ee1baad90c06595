"""cltune tunes OpenCL kernels together with the way that data gets to them and back.

The names in `__all__` are the public interface. Submodules are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

# Imported at once, because it must see every fork from here on. OpenCL does not survive one.
from tuner.system import machine as _machine  # noqa: F401

# Each name is imported on first use. So `import tuner` is quick, and loads no OpenCL driver.
_MODULES = {
    "codegen.export": "Exported export",
    "frontends.init.starting_file": "init",
    "errors": "CltuneError NotTunedError RequestError",
    "formats.importing": "Imported import_",
    "hardware.device": "Device",
    "frontends.lines.elementwise": "elementwise",
    "frontends.lines.reduce": "reduce",
    "frontends.lines.stencil": "stencil",
    "probing.probe": "Probe probe",
    "reporting.compare": "compare",
    "reporting.report": "report",
    "reporting.comparison": "Comparison",
    "reporting.stored_trials": "read_trials",
    "runtime.best": "best",
    "tuning.load": "load",
    "runtime.query": "Found",
    "runtime.stream": "Stream",
    "runtime.tuned": "Tuned",
    "frontends.registry": "spaces",
    "space.declarations": "Buffer Image In InOut Launch Local Out Pitch Sampler Split",
    "frontends.define": "define",
    "space.rule": "Rule",
    "space.scalars": "Scalar",
    "frontends.space": "Space",
    "trial": "Trial",
    "tuning.api": "search search_many tune",
    "tuning.device_group": "devices",
    "tuning.regressions": "Checked check",
    "tuning.replay": "Replay replay",
    "tuning.interrupted": "Interrupted",
    "tuning.result": "Result",
    "tuning.winners": "Results",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}

if TYPE_CHECKING:
    from tuner.codegen.export import Exported, export
    from tuner.errors import CltuneError, NotTunedError, RequestError
    from tuner.formats.importing import Imported, import_
    from tuner.frontends.define import define
    from tuner.frontends.init.starting_file import init
    from tuner.frontends.lines.elementwise import elementwise
    from tuner.frontends.lines.reduce import reduce
    from tuner.frontends.lines.stencil import stencil
    from tuner.frontends.registry import spaces
    from tuner.frontends.space import Space
    from tuner.hardware.device import Device
    from tuner.probing.probe import Probe, probe
    from tuner.reporting.compare import compare
    from tuner.reporting.comparison import Comparison
    from tuner.reporting.report import report
    from tuner.reporting.stored_trials import read_trials
    from tuner.runtime.best import best
    from tuner.runtime.query import Found
    from tuner.runtime.stream import Stream
    from tuner.runtime.tuned import Tuned
    from tuner.space.declarations import (
        Buffer,
        Image,
        In,
        InOut,
        Launch,
        Local,
        Out,
        Pitch,
        Sampler,
        Split,
    )
    from tuner.space.rule import Rule
    from tuner.space.scalars import Scalar
    from tuner.trial import Trial
    from tuner.tuning.api import search, search_many, tune
    from tuner.tuning.device_group import devices
    from tuner.tuning.interrupted import Interrupted
    from tuner.tuning.load import load
    from tuner.tuning.regressions import Checked, check
    from tuner.tuning.replay import Replay, replay
    from tuner.tuning.result import Result
    from tuner.tuning.winners import Results

__all__ = [
    "Buffer", "Checked", "CltuneError", "Comparison", "Device", "Exported", "Found", "Image",
    "Imported", "In", "InOut", "Interrupted", "Launch", "Local", "NotTunedError", "Out", "Pitch",
    "Probe", "Replay", "RequestError", "Result", "Results", "Rule", "Sampler", "Scalar", "Space",
    "Split", "Stream", "Trial", "Tuned", "best", "check", "compare", "define", "devices",
    "elementwise", "export", "import_", "init", "load", "probe", "read_trials", "reduce",
    "replay", "report", "search", "search_many", "spaces", "stencil", "tune",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'tuner' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tuner.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
