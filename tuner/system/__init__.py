"""All that differs between Linux, macOS and Windows. No other package asks which one this is."""

import sys

if sys.platform == "win32":
    from tuner.system import windows as native
else:
    from tuner.system import posix as native

__all__ = ["native"]
