"""On PYTHONPATH, this takes away what macOS lacks, so that the code for macOS runs on Linux."""

import os

from tuner.system import posix

del os.memfd_create, os.sched_getaffinity
posix.IS_LINUX = False
