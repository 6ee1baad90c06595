import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage
from support import sql

import tuner
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space import catalog
from tuner.space.problem import Problem

RNG = np.random.default_rng(0)
IMAGE, WEIGHTS = RNG.random((37, 52), np.float32), RNG.random((3, 3), np.float32)
EXPECTED = ndimage.correlate(IMAGE, WEIGHTS, mode="constant")
WINDOWED = {"vec": 4, "window": True, "unroll_x": True}


@pytest.fixture(scope="module")
def tuned_db(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "cltune.db"
    for size in ("64x64x3", "500x400x3"):
        values = {**WINDOWED, "tile_x": 1, "tile_y": 2, "local_tile": "none"}
        tuner.search(
            "convolution",
            device=device,
            size=size,
            trials=2,
            memory="use_host",
            set=values,
            db=path,
        )
    return path


@pytest.fixture(scope="module")
def convolve(device, tuned_db):
    return tuner.load("convolution", device=device, db=tuned_db)


def layouts(array):
    unaligned = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    offset = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    strided = np.empty((len(array), 2 * array.shape[1]), array.dtype)[::-1, ::2]
    for layout in (unaligned, offset, strided, np.empty_like(array, order="F"), array.copy()):
        layout[...] = array
        yield layout


def test_every_layout_with_every_strategy(device, queue, strategies):
    space = catalog.resolve("convolution")
    problem = Problem(space, space.size("37x52x3"), device, "call")
    plan = problem.plan({**problem.baseline, **WINDOWED})
    program, runner = Program(queue, plan), Runner(queue, 1)
    # PoCL takes any host pointer, though it does not say so.
    for strategy in [*strategies, *(["svm_system"] if "Portable" in device.driver else [])]:
        for image, out in zip(layouts(IMAGE), layouts(IMAGE * np.nan), strict=True):
            image.flags.writeable = False
            arrays = {"image": image, "weights": WEIGHTS, "out": out}
            runner.call(program, replace(plan, memory_in=strategy, memory_out=strategy), arrays)
            np.testing.assert_allclose(out, EXPECTED, 1e-5, err_msg=strategy)
            np.testing.assert_array_equal(image, IMAGE)


def test_results_are_the_callers_own(convolve):
    first = convolve(IMAGE.astype(">f4"), WEIGHTS)
    out = np.empty_like(IMAGE)
    assert convolve(2 * IMAGE, WEIGHTS, out=out) is out
    np.testing.assert_allclose(first, EXPECTED, 1e-5)
    np.testing.assert_allclose(out, 2 * EXPECTED, 1e-5)
    assert convolve.timing.time_ms > convolve.timing.kernel_ms > 0


def test_arrays_may_overlap(convolve):
    image = IMAGE.copy()
    np.testing.assert_allclose(convolve(image, WEIGHTS, out=image), EXPECTED, 1e-5)
    squared = ndimage.correlate(WEIGHTS, WEIGHTS, mode="constant")
    np.testing.assert_allclose(convolve(WEIGHTS, WEIGHTS), squared, 1e-5)


def test_threads_share_one_callable(convolve):
    with ThreadPoolExecutor(4) as pool:
        for k, result in enumerate(pool.map(lambda k: convolve(IMAGE * k, WEIGHTS), range(40))):
            np.testing.assert_allclose(result, k * EXPECTED, 1e-5)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((IMAGE,), {}, "takes the arrays (image, weights)"),
        ((IMAGE.astype(np.uint8), WEIGHTS), {}, "not uint8"),
        ((IMAGE.astype(float), WEIGHTS), {}, "no winner for float64"),
        ((IMAGE, WEIGHTS.astype(float)), {}, "weights is float64, and must be float32"),
        ((IMAGE[None], WEIGHTS), {}, "image has the shape (1, 37, 52)"),
        ((IMAGE[:0], WEIGHTS), {}, "height=0 is out of range"),
        ((IMAGE, WEIGHTS[:2, :2]), {}, "must be odd"),
        ((IMAGE, WEIGHTS[:, :1]), {}, "weights has the shape (3, 1)"),
        ((IMAGE, WEIGHTS), {"out": IMAGE.T}, "of the shape (37, 52)"),
    ],
)
def test_wrong_arrays_are_named(convolve, arrays, options, message):
    with pytest.raises(tuner.CltuneError, match=re.escape(message)):
        convolve(*arrays, **options)


def test_best_says_which_search_answered(device, tuned_db):
    def answer(size):
        found = tuner.best("convolution", device=device, size=size, db=tuned_db)
        return found.match, found.size.dims["height"]

    assert answer("64x64x3") == ("exact", 64)
    assert answer((80, 50, 3)) == ("nearest_size", 64)
    assert answer({"height": 1080, "width": 1920}) == ("nearest_size", 500)
    with pytest.raises(tuner.NotTunedError, match=r"cltune search .* --objective stream"):
        tuner.best("convolution", device=device, objective="stream", db=tuned_db)


def test_a_lookup_creates_no_database(db):
    with pytest.raises(tuner.NotTunedError, match="Run: cltune search"):
        tuner.load("convolution")
    assert not db.exists()


def test_stored_text_never_reaches_a_kernel(device, tuned_db, db):
    shutil.copy(tuned_db, db)
    for table in ("trials", "finalists"):
        sql(db, f"UPDATE {table} SET config = json_set(config, '$.weights_in', ?)", "global; oops")
    assert "oops" in json.loads(sql(db, "SELECT config FROM best")[0][0])["weights_in"]
    with pytest.raises(tuner.NotTunedError):
        tuner.load("convolution", device=device)


def test_import_and_lookup_stay_light(tuned_db):
    script = (
        "import sys, tuner; heavy = {'optuna', 'scipy', 'pyopencl', 'sqlite_utils'}\n"
        "print(sorted(heavy & set(sys.modules))); tuner.best('convolution', db=sys.argv[1])\n"
        "print(sorted(heavy & set(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tuned_db], text=True)
    assert printed.splitlines() == ["[]", "['pyopencl', 'sqlite_utils']"]
