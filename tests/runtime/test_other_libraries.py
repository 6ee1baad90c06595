"""Arrays that are not NumPy's: by DLPack, the buffer protocol or `__array__`."""

import array
import ctypes
import mmap

import numpy as np
import pyopencl.array as cla
import pytest
from calls import skip_checks
from PIL import Image
from support import doubling, tune

import tuner
from tuner.host import address
from tuner.runtime.routes import Route
from tuner.tuning.options import read_inputs

N = 64
X = np.arange(N, dtype=np.float32)
SOURCE = """
kernel void three(global const float *x, global float *a, global float *b, global float *sum)
{
    const int i = get_global_id(0);
    a[i] = 2 * x[i];
    b[i] = 3 * x[i];
    sum[i] += x[i];
}
"""


class Tensor:
    """Has nothing but DLPack."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


class OldTensor(Tensor):
    """Has DLPack from before 1.0, which cannot say that memory is writable."""

    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()

    def __array__(self, dtype=None, copy=None):
        return self.values


class CopyingTensor(Tensor):
    def __dlpack__(self, **options):
        return self.values.copy().__dlpack__(**options)


class NegatedTensor(Tensor):
    def is_neg(self):
        return True


class GpuTensor(Tensor):
    def __dlpack__(self, **options):
        capsule = self.values.__dlpack__()
        pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
        pointer_of.restype, pointer_of.argtypes = (
            ctypes.c_void_p,
            [ctypes.py_object, ctypes.c_char_p],
        )
        # The device's type follows the pointer to the data, and 2 is CUDA.
        place = pointer_of(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        ctypes.c_int32.from_address(place).value = 2
        return capsule


def through(wrap):
    def make(values):
        memory = values.copy()
        return wrap(memory), memory

    return make


def in_an_array(values):
    own = array.array("f", values)
    return own, np.frombuffer(own, np.float32)


def strided(values):
    memory = np.repeat(values, 2)[::2]
    return Tensor(memory), memory


# Each returns another library's array with these values, and NumPy's view of its memory.
KINDS = {
    "dlpack": through(Tensor),
    "old dlpack": through(OldTensor),
    "strided dlpack": strided,
    "memoryview": through(memoryview),
    "ctypes": through((ctypes.c_float * N).from_buffer),
    "array": in_an_array,
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    skip_checks(monkeypatch)


@pytest.fixture(scope="module")
def space():
    args = [
        tuner.In(X, name="x"),
        tuner.Out(X, name="a"),
        tuner.Out(X, name="b"),
        tuner.InOut(X, name="sum"),
    ]
    return tuner.define(source=SOURCE, kernel="three", args=args, params={"P": [1]}, global_size=N)


@pytest.fixture
def three(space, queue):
    return tuner.load(space, queue=queue)


@pytest.fixture
def addresses(monkeypatch):
    """Where the arrays are that the last call handed to its memory strategies."""
    seen, call = {}, Route.call

    def watched(route, arrays, scalars):
        seen.update({name: address(each) for name, each in arrays.items()})
        return call(route, arrays, scalars)

    monkeypatch.setattr(Route, "call", watched)
    return seen


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_uses_the_callers_memory_and_returns_its_objects(three, addresses, kind):
    (x, a, b, total), memory = zip(*(KINDS[kind](X) for _ in range(4)), strict=True)
    returned = three(x, sum=total, out=[a, b])
    assert [*map(id, returned)] == [id(a), id(b), id(total)]
    np.testing.assert_array_equal(memory, [X, 2 * X, 3 * X, 2 * X])
    assert addresses == dict(zip(["x", "a", "b", "sum"], map(address, memory), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_test_data_is_a_view(kind):
    own, memory = KINDS[kind](X)
    views = [wrap(own).array for wrap in (tuner.In, tuner.Out, tuner.InOut)]
    for view in [*views, read_inputs({"x": own})["x"]]:
        assert (address(view), view.strides) == (address(memory), memory.strides)


def test_a_call_lets_go_of_the_memory(space, queue, strategies):
    """An mmap cannot be closed while a view of it exists."""
    for strategy in strategies:
        config = {"memory_in": strategy, "memory_out": strategy}
        three = tuner.load(space, queue=queue, config=config)
        with mmap.mmap(-1, X.nbytes) as mapped, memoryview(mapped).cast("f") as total:
            three(X, total)
            assert mapped[:] == X.tobytes()


def test_an_output_may_be_an_input_too(three):
    x, total = Tensor(X.copy()), np.zeros_like(X)
    _, b, _ = three(x, total, out=(x, np.empty_like(X)))
    np.testing.assert_array_equal([x.values, b, total], [2 * X, 3 * X, X])
    with pytest.raises(tuner.RequestError, match="a and b share memory"):
        three(X, total, out=(x, memoryview(x.values)))


def test_map_waits_for_an_array_that_each_frame_changes(three):
    total = Tensor(np.zeros_like(X))
    results = list(three.map((Tensor(k * X) for k in range(8)), total))
    assert all(result[2] is total for result in results)
    np.testing.assert_array_equal([a for a, _, _ in results], [2 * k * X for k in range(8)])
    np.testing.assert_array_equal(total.values, 28 * X)


def test_a_stream_and_a_call_on_the_device_take_them(three, queue):
    with three.stream(x=Tensor(X)) as stream:
        with stream.write() as total:
            total[...] = 1
        with stream.read() as (_, _, total):
            np.testing.assert_array_equal(total, X + 1)
    a, _, _ = three(Tensor(X), cla.zeros(queue, N, np.float32))
    np.testing.assert_array_equal(a.get(), 2 * X)


def test_bytes_are_uint8_and_a_number_takes_a_tensors_type(queue):
    add = tuner.load(tuner.elementwise("out = a + b"), queue=queue)
    result = add(Tensor(X), 2.0)
    assert result.dtype == np.float32 and (result == X + 2).all()
    for out in (bytearray(3), ctypes.create_string_buffer(3)):
        assert add(b"\1\2\3", bytearray(b"\4\5\6"), out=out) is out
        assert bytes(out) == b"\5\7\11"
    assert add(Image.new("L", (3, 1), 7), 1).tolist() == [[8, 8, 8]]
    empty = array.array("f")
    assert add(empty, empty, out=empty) is empty


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (X.tobytes(), "this bytes lends its memory only for reading"),
        (memoryview(X).toreadonly(), "only for reading"),
        (Tensor(np.frombuffer(X.tobytes(), np.float32)), "only for reading"),
        (Image.new("F", (N, 1)), "only for reading"),
        (CopyingTensor(X), "gives only a copy"),
        (X.tolist(), "must be a writable array, and cannot be"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_output_that_would_be_lost_is_refused(three, given, message):
    with pytest.raises(tuner.RequestError, match=message):
        three(X, X.copy(), out=[X.copy(), given])
    with pytest.raises(tuner.RequestError, match=message):
        three(X, given)
    with pytest.raises(tuner.RequestError, match=message):
        next(three.map([X], given))


def test_other_refusals_name_the_way_out(three):
    for take in (tuner.In, lambda x: three(x, X.copy()), lambda x: three(X, x)):
        with pytest.raises(tuner.RequestError, match=r"device.*\.cpu\(\) fetches"):
            take(GpuTensor(X))
        with pytest.raises(tuner.RequestError, match="resolve_neg"):
            take(NegatedTensor(X))
    with pytest.raises(tuner.RequestError, match=r"It is uint8 .* give numpy\.ndarray"):
        three(X, X.copy(), out=[X.copy(), bytearray(X.nbytes)])
    for given in ([1.0], np.float32(1), "x.npy"):
        with pytest.raises(tuner.RequestError, match="Give an array, such as"):
            tuner.In(given)


def test_a_search_takes_them_as_arguments_and_from_its_reference(cpu):
    args = [tuner.Out(array.array("f", X)), tuner.In(Tensor(X)), np.int32(N)]
    result = tune(N, args=args, reference=lambda x: Tensor(2 * x), params={"WG": [16]})
    assert result.counts == {"ok": 1}


def test_expected_outputs_are_views():
    for wrap in (Tensor, memoryview, lambda x: [Tensor(x)]):
        (view,) = tuner.define(**doubling(N, reference=wrap(X))).reference.outputs
        assert address(view) == address(X)


@pytest.mark.soak
def test_a_search_is_judged_by_their_values(cpu):
    assert tune(N, fill=lambda rng: Tensor(X + 1)).best.right
    assert tuner.search(
        tuner.define(**doubling(N)), inputs={"arg1": Tensor(X)}, trials=1
    ).best.right
    with pytest.raises(tuner.CltuneError, match="wrong"):
        tune(N, reference=lambda x: Tensor(3 * x))
