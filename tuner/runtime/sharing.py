# TODO(callers): use tuner.runtime.routes
from tuner.runtime.routes import SharedRoute, can_share, shared_route

__all__ = ["SharedRoute", "can_share", "shared_route"]
