"""All code that differs between Linux, macOS and Windows."""

import sys

if sys.platform == "win32":
    from tuner.system import windows as native
else:
    from tuner.system import posix as native

__all__ = ["native"]
