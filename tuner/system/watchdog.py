"""How long the operating system lets a kernel run on a GPU."""

import math
import sys
from contextlib import suppress


def gpu_limit_seconds() -> float:
    """Windows states its limit, as `TdrDelay`. Elsewhere only a reset shows that there is one."""
    if sys.platform != "win32":
        return math.inf
    import winreg

    settings = {"TdrLevel": 3, "TdrDelay": 2}
    path = r"System\CurrentControlSet\Control\GraphicsDrivers"
    for name in settings:
        with suppress(OSError, ValueError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            settings[name] = int(winreg.QueryValueEx(key, name)[0])
    return settings["TdrDelay"] if settings["TdrLevel"] else math.inf
