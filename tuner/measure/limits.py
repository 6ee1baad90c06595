"""How much a search may hold, and so how many workers it starts."""

from tuner.errors import RequestError
from tuner.measure.setup import Setup
from tuner.system import machine

# A config that takes this many times the best is not timed any further.
HOPELESS = 3.0
# One that takes ten times the best, and over this many ms, runs as seldom as can be.
_TEDIOUS_MS = 200
# Drivers keep something of every program, so a worker is replaced after this many.
PROGRAMS_PER_WORKER = 100
# A worker keeps the buffers of this many pairs of strategies: enough for a run-off.
PLANS_KEPT = 4

_MOST_WORKERS = 14
_PROCESS_BYTES = 2**29
_GIB = 2**30


def tedious(ms: float, best_ms: float) -> bool:
    return ms > max(_TEDIOUS_MS, 10 * best_ms)


def _sizes(setup: Setup) -> tuple[int, int]:
    inputs = sum(buffer.nbytes for buffer in setup.buffers if buffer.is_input)
    return inputs, sum(buffer.nbytes for buffer in setup.buffers if buffer.is_output)


def _per_worker(setup: Setup) -> tuple[int, int]:
    """Bytes on the device and on the host. Inputs have an original, and outputs two bounds."""
    inputs, outputs = _sizes(setup)
    transfers = 0 if setup.objective == "kernel" else PLANS_KEPT * (inputs + outputs)
    on_device = 2 * inputs + 3 * outputs + transfers
    return on_device, transfers + (on_device if setup.device.shares_host else 0)


def require_fit(setup: Setup) -> None:
    inputs, outputs = _sizes(setup)
    on_device, on_host = _per_worker(setup)
    # Two sets of shared data, and the reference's own in float64.
    on_host += 4 * inputs + 6 * outputs
    for place, needed, there in (
        (setup.device.name, on_device, setup.device.global_memory),
        ("the host", on_host, machine.physical_memory()),
    ):
        if needed > there:
            raise RequestError(
                f"Tuning {setup.size} with verification needs {needed / _GIB:,.1f} GiB on "
                f"{place}, which has {there / _GIB:,.1f} GiB. Choose a smaller size."
            )


def worker_count(setup: Setup) -> int:
    """One for each core, within a third of the device's memory and of the host's."""
    cores = machine.cores()
    on_device, on_host = _per_worker(setup)
    most = min(
        _MOST_WORKERS,
        setup.most_workers,
        (cores if cores <= 4 else cores - 1) // setup.neighbours,
        setup.device.global_memory // 3 // (on_device + _PROCESS_BYTES),
        machine.physical_memory() // 3 // setup.neighbours // (on_host + _PROCESS_BYTES),
    )
    return max(1, most)
