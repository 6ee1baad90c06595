"""`search`, `search_many` and `tune`."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from tuner.errors import RequestError
from tuner.frontends import catalog
from tuner.frontends.define import DEFINE_TYPES, Reference, Swap, define
from tuner.hardware.device import Selector, Selectors, as_list, is_all, pair_named
from tuner.measure.client import WorkerPool
from tuner.measure.health import open_preferred
from tuner.measure.setup import DEFAULT_TIMEOUT, usable_cores
from tuner.space.argument_types import DEVICES, SIZE_OR_RANGE, checked, documented_like
from tuner.space.declarations import ExpressionLike, Extent
from tuner.space.scalars import Scalar
from tuner.space.size import SizeLike
from tuner.space.size_range import RangeLike
from tuner.space.space import Tolerance
from tuner.system.processes import one_interrupt
from tuner.trial import Trial, Value
from tuner.tuning.interrupted import Interrupted
from tuner.tuning.options import InputLike, Options
from tuner.tuning.result import Result
from tuner.tuning.winners import Results

if TYPE_CHECKING:
    from tuner.tuning.dask_backend import Address
    from tuner.tuning.options import BaseSampler


@checked(space=catalog.SPACE, device=DEVICES, size=SIZE_OR_RANGE)
def search(
    space: catalog.SpaceLike,
    *,
    device: Selector = None,
    size: SizeLike | RangeLike = None,
    dtype: DTypeLike | None = None,
    inputs: Mapping[str, InputLike] | None = None,
    objective: str = "call",
    metrics: Mapping[str, ExpressionLike] | None = None,
    trials: int | None = None,
    time: float | None = None,
    memory: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    sampler: "str | BaseSampler" = "model",
    timeout: float = DEFAULT_TIMEOUT,
    seed: int | None = None,
    fresh: bool = False,
    cluster: "Address | None" = None,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Result:
    """Tunes a space on a device, and stores the winner. Run it again to add more trials.

    Args:
        space: A built-in name, the path of a `.py` file, a `Space`, or a name given to `define`.
        device: A kind such as `"gpu"`, an index, part of a name, a `Device`, or `"cpu+gpu"`.
        size: Such as `(1080, 1920)` or `{"height": 1080}`. Or a range: `"m=1..4096"`, `"@s.csv"`.
        dtype: One of the space's element types. The default is its first.
        inputs: Your own test data: arrays or `.npy` files, by input name. They also set the size.
        objective: `"call"`, `"stream"`, `"first-call"`, `"kernel"`, `"energy"`, or a metric's name.
        metrics: Your own figures, such as `{"gflops": "flops / kernel_ms / 1e6"}`.
        trials: The number of new trials.
        time: Seconds for the whole search. With neither `trials` nor `time`, it takes up to 60.
        memory: The only memory strategies to try, such as `["copy", "pinned"]`.
        set: The only values to try for some parameters, such as `{"vec": [4, 8]}`.
        sampler: `"model"`, `"tpe"`, `"random"`, `"exhaustive"`, or an Optuna sampler object.
        timeout: Seconds for one compile, and for one run.
        seed: Seeds the sampler and the test data.
        fresh: Ignores stored trials. The stored winner still enters the run-off.
        cluster: A Dask scheduler's address or file, or a `distributed.Client`.
        db: The database file. The default is `$CLTUNE_DB`, or else a file in your data folder.
        progress: Whether to show progress. By default, a bar is shown on a terminal.
        on_trial: Called with each `Trial`, once it is stored.

    Example:
        result = tuner.search("add", size=(256, 256), trials=3)
        print(result.best.config, result.best.time_ms)
    """
    options = Options.from_arguments(locals())
    if any(map(is_all, (space, size, device))) or isinstance(device, list | tuple):
        raise RequestError("search tunes one space on one device. Use tuner.search_many.")
    resolved = catalog.resolve(space, anew=True)
    with one_interrupt(), _early_workers(options, [device], cluster) as started:
        from tuner.runtime.devices import present_devices
        from tuner.tuning.batch import run_search

        if cluster is None and (pair := pair_named(device, present_devices)):
            from tuner.tuning.several_devices import search_pair

            return search_pair(resolved, pair, size, options, started)
        return run_search(resolved, device, size, options, cluster, started=started)


@contextmanager
def _early_workers(
    options: Options, selectors: Sequence[Selector], cluster: "Address | None"
) -> Iterator[WorkerPool]:
    """Starts the workers. The rest of cltune is imported only then, while they start."""
    count = min(options.most_workers, usable_cores()) if cluster is None else 0
    with WorkerPool(options.objective, count) as pool:
        if count and len(selectors) == 1 and not is_all(selectors[0]):
            open_preferred(selectors[0], pool)
        yield pool


@documented_like(search)
@checked(spaces=catalog.SPACES)
def search_many(
    spaces: catalog.SpaceLike | Sequence[catalog.SpaceLike],
    *,
    devices: Selectors = None,
    sizes: str | Sequence[SizeLike | RangeLike] | None = None,
    dtype: DTypeLike | None = None,
    inputs: Mapping[str, InputLike] | None = None,
    objective: str = "call",
    metrics: Mapping[str, ExpressionLike] | None = None,
    trials: int | None = None,
    time: float | None = None,
    memory: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    sampler: "str | BaseSampler" = "model",
    timeout: float = DEFAULT_TIMEOUT,
    seed: int | None = None,
    fresh: bool = False,
    cluster: "Address | None" = None,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Results:
    """Tunes each space at each size on each model of device. Each search gets the whole budget.

    Args:
        spaces: A list of spaces, as `search` takes them, or `"all"` for the built-in ones.
        devices: A list of devices, as `search` takes them, or `"all"`.
        sizes: A list of sizes and ranges, or `"all"` for the default and those in your database.

    Example:
        print(tuner.search_many(["add", "transpose"], sizes=["64x64"], trials=2))
    """
    options = Options.from_arguments(locals())
    wanted: Sequence[SizeLike | RangeLike] = [sizes] if isinstance(sizes, str) else sizes or [None]
    selectors: Sequence[Selector] = as_list(devices) or [None]
    with one_interrupt(), _early_workers(options, selectors, cluster) as started:
        from tuner.tuning.batch import BatchRunner, plan_batch, resolve_spaces
        from tuner.tuning.device_group import device_groups
        from tuner.tuning.progress import ProgressDisplay
        from tuner.tuning.several_devices import fastest_devices

        if not (resolved := resolve_spaces(catalog.as_spaces(spaces))):
            raise RequestError("There is nothing to search. Give at least one space.")
        with device_groups(selectors, cluster, started) as groups:
            batch = plan_batch(resolved, wanted, groups, options)
            results = BatchRunner(groups, batch, options).run()
        try:
            with ProgressDisplay(options.progress).shown() as display:
                is_every_device = any(map(is_all, selectors))
                fastest = fastest_devices(results.searches, is_every_device, display.say)
        except KeyboardInterrupt:
            raise Interrupted(results) from None
    return replace(results, fastest=fastest)


@documented_like(search, define)
@checked(**DEFINE_TYPES, device=DEVICES, size=SIZE_OR_RANGE)
def tune(
    *,
    kernel: str,
    args: Sequence[Any],
    params: Mapping[str, Iterable[Any]] | None = None,
    rewrite: bool | Sequence[str] | None = None,
    global_size: Extent,
    local_size: Extent | None = None,
    source: str | Path | None = None,
    template: str | Path | None = None,
    name: str | None = None,
    dims: Mapping[str, int] | None = None,
    scalars: Sequence[Scalar] = (),
    repeat: int | Scalar | ExpressionLike | None = None,
    swap: Swap = (),
    constraints: Sequence[ExpressionLike] = (),
    constants: Mapping[str, Value] | None = None,
    local_bytes: int | ExpressionLike = 0,
    baseline: Mapping[str, Value] | None = None,
    fill: Callable[..., Any] | None = None,
    reference: Reference | None = None,
    verify: Callable[..., Any] | None = None,
    rtol: Tolerance | None = None,
    atol: Tolerance | Callable[..., Any] | None = None,
    mismatches: float = 0,
    flops: float | ExpressionLike | None = None,
    options: str | Sequence[str] = (),
    include_dirs: Sequence[str | Path] = (),
    alignment: int | None = None,
    device: Selector = None,
    size: SizeLike | RangeLike = None,
    dtype: DTypeLike | None = None,
    inputs: Mapping[str, InputLike] | None = None,
    objective: str = "call",
    metrics: Mapping[str, ExpressionLike] | None = None,
    trials: int | None = None,
    time: float | None = None,
    memory: str | Sequence[str] | None = None,
    set: Mapping[str, Any] | None = None,
    sampler: "str | BaseSampler" = "model",
    timeout: float = DEFAULT_TIMEOUT,
    seed: int | None = None,
    fresh: bool = False,
    cluster: "Address | None" = None,
    db: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Result:
    """Tunes a kernel of your own. It is `search(define(...), ...)` in one call.

    Args:
        size: Only where dimensions have names. By default, the arrays in `args` give the size.

    Example:
        x = np.random.default_rng(0).random(100_000, np.float32)
        result = tuner.tune(
            source='''__kernel void twice(__global float *y, __global const float *x, int n)
                      { int i = get_global_id(0); if (i < n) y[i] = 2 * x[i]; }''',
            kernel="twice", args=[tuner.Out(x), tuner.In(x), np.int32(x.size)],
            params={"WG": [16, 64]}, global_size=x.size, local_size="WG",
            reference=lambda x: 2 * x, trials=2,
        )
    """
    given = dict(locals())
    space = define(**{name: given.pop(name) for name in inspect.signature(define).parameters})
    return search(space, **given)
