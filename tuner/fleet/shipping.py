"""Pickles a setup for a machine that has none of the user's files."""

import sys
import threading
from functools import cache
from importlib import metadata

import cloudpickle

from tuner.errors import RequestError
from tuner.measure.setup import Setup

# Cloudpickle's list of modules is global.
_one_at_a_time = threading.Lock()


@cache
def _installed() -> set[str]:
    return {"tuner", "__main__", *sys.stdlib_module_names, *metadata.packages_distributions()}


def shipped(setup: Setup) -> bytes:
    """Functions from the user's own modules go by value, and those of packages by name."""
    with _one_at_a_time:
        listed = cloudpickle.list_registry_pickle_by_value()
        own = [
            module
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] not in _installed()
            and name not in listed
            and getattr(module, "__name__", None) == name
            and str(getattr(module, "__file__", "")).endswith(".py")
        ]
        for module in own:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(setup))
        except Exception as error:
            raise RequestError(
                f"The space cannot travel to the cluster: {error}. Let its reference, fill and "
                "atol use only what can be pickled, and no open file or OpenCL object."
            ) from None
        finally:
            for module in own:
                cloudpickle.unregister_pickle_by_value(module)
