"""How a variant fails."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from tuner.errors import VariantError
from tuner.trial import Status

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.INVALID_BUFFER_SIZE)


@contextmanager
def failing_as(status: Status) -> Iterator[None]:
    """Turns the driver's errors into a status. After one, the context cannot be trusted."""
    try:
        yield
    except cl.Error as error:
        actual = "launch_error" if error.code in _OUT_OF_MEMORY else status
        raise VariantError(actual, str(error), tainted=True) from None
