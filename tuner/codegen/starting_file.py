# TODO(callers): use tuner.frontends.init.starting_file
from tuner.frontends.init.starting_file import _toml, init

__all__ = ["_toml", "init"]
