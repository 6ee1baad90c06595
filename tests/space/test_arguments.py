"""Arguments of a wrong type, and arrays that a kernel could misread."""

import inspect
import re

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pyopencl.tools
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import DOUBLE, doubling, store

import tuner

A = np.random.default_rng(0).random((64, 64), np.float32)
SPACE = {
    "name": "own",
    "source": DOUBLE,
    "params": {"WG": [16]},
    "dims": {"n": 8},
    "buffers": [tuner.Buffer("y", "out", ["n"])],
    "launches": [tuner.Launch("twice", args=["y"], global_size=8)],
}
# Valid arguments for each public function and class.
VALID = {
    "Buffer": {"name": "x", "role": "in", "shape": ["n"]},
    "Image": {"name": "x"},
    "In": {"array": A},
    "InOut": {"array": A},
    "Launch": {"kernel": "k", "args": [], "global_size": 1},
    "Local": {"nbytes": 4},
    "Out": {"array": A},
    "Pitch": {"name": "x"},
    "Sampler": {},
    "Scalar": {"name": "a", "default": np.float32(1)},
    "Space": SPACE,
    "Split": {"axis": "n"},
    "best": {"space": "add"},
    "check": {"space": "add"},
    "compare": {"space": "add"},
    "define": doubling(),
    "devices": {},
    "elementwise": {"line": "out = x"},
    "export": {"space": "add"},
    "import_": {"files": "table.csv"},
    "init": {"file": "kernel.cl"},
    "load": {"space": "add"},
    "probe": {},
    "read_trials": {},
    "reduce": {"line": "x"},
    "replay": {"file": "table.csv"},
    "report": {},
    "search": {"space": "add"},
    "search_many": {"spaces": ["add"]},
    "stencil": {"line": "out = u[1]"},
    "tune": doubling(),
}


def accepted(*names):
    return set(" ".join(names).split())


FLAGS = "exact fresh progress quick probe measure from_file_names any_size any_shape zeroed"
FLAGS += " profiling channel_axis normalized optional rewrite"
NUMBERS = "time timeout tune rtol atol flops traffic local_bytes nbytes mismatches default"
NUMBERS += " tolerance cval"
WHOLE = "trials seed alignment halo size device devices global_size local_size when repeat"
WHOLE += " row_axes steps workers"
FUNCTIONS = "reference fill on_trial atol flops traffic local_bytes nbytes halo when shape"
FUNCTIONS += " extended_shape arrange default_config verify repeat"
TEXTS = """name description kernel role axis combine source template options include_dirs space
    spaces device devices device_name size sizes dtype objective memory sampler cluster db format
    out file files history results record extended_shape line preamble index"""
EXPRESSIONS = "global_size local_size local_bytes nbytes flops traffic halo when shape repeat"
RESULT_TYPES = "Comparison Device Exported Found Imported Probe Replay Result Results Stream Trial"
RESULT_TYPES += " Rule Checked"
LISTS = """args options include_dirs memory shape files history space spaces sizes dtypes device
    devices results"""
# Values, with the arguments that take their type.
VALUES = [
    (st.builds(object), accepted()),
    (st.complex_numbers(), accepted()),
    (st.binary(min_size=9).map(lambda b: b"?" + b), accepted("array reference")),
    (st.floats(0.5, 9.5).filter(lambda x: x % 1), accepted(NUMBERS)),
    (st.integers(1, 9), accepted(FLAGS, NUMBERS, WHOLE)),
    (st.booleans(), accepted(FLAGS, "when")),
    (st.sampled_from(["A == B", "no", "64"]), accepted(TEXTS, EXPRESSIONS)),
    (st.just(lambda: 1), accepted(FUNCTIONS, "global_size local_size dtype")),
    (st.lists(st.builds(object), min_size=1, max_size=3), accepted("args swap")),
    (st.dictionaries(st.integers(), st.integers(), min_size=1), accepted()),
    (st.just(["A == B"]), accepted(LISTS, "constraints global_size local_size")),
]


def test_all_public_functions_are_covered():
    errors = {name for name in tuner.__all__ if name.endswith(("Error", "Interrupted"))}
    assert {*VALID, *errors, *RESULT_TYPES.split(), "Tuned", "spaces"} == {*tuner.__all__}


@pytest.mark.parametrize("function", VALID)
@settings(max_examples=5, phases=[Phase.generate])
@given(data=st.data())
def test_an_argument_of_a_wrong_type_is_named(function, data):
    for values, takers in VALUES:
        value = data.draw(values)
        for name in sorted(inspect.signature(getattr(tuner, function)).parameters.keys() - takers):
            if (function, name, type(value)) == ("reduce", "axis", int):
                continue
            with pytest.raises(tuner.RequestError, match=rf"\b{name}\b"):
                getattr(tuner, function)(**{**VALID[function], name: value})


def test_a_constraint_in_a_string_is_never_ignored():
    with pytest.raises(
        tuner.RequestError, match=r"constraints cannot be 'A == B'. Give a list of strings"
    ):
        tuner.define(**doubling(constraints="A == B"))
    with pytest.raises(tuner.RequestError, match="constraint 1 asks for unknown name 'A'"):
        tuner.define(**doubling(constraints=["A == B"]))


def test_a_wrong_keyword_is_named_and_is_still_a_type_error():
    with pytest.raises(TypeError, match=r"no argument 'devise'. Did you mean 'device'") as caught:
        tuner.load("add", devise="cpu")
    assert isinstance(caught.value, tuner.RequestError)


def test_tune_and_search_many_repeat_their_arguments_faithfully():
    def of(function, *left_out):
        parameters = inspect.signature(function).parameters
        return {name: each for name, each in parameters.items() if name not in left_out}

    assert of(tuner.tune) == of(tuner.define) | of(tuner.search, "space")
    shared = of(tuner.search, "space", "device", "size")
    assert of(tuner.search_many, "spaces", "devices", "sizes") == shared


def test_a_list_is_as_good_as_a_tuple(device):
    space = tuner.Space(
        "listed",
        source=DOUBLE,
        dims={"h": 4, "w": 4},
        params={"WG": [16]},
        buffers=[tuner.Buffer("y", "out", ["h", "w"]), tuner.Buffer("x", "in", ["h", "w"])],
        launches=[
            tuner.Launch(
                "twice",
                args=["y", "x", lambda h, w: np.int32(h * w)],
                global_size=lambda h, w: [h * w],
                local_size=[16],
            )
        ],
        constraints=(each for each in [lambda WG: WG > 0]),
        reference=lambda x: 2 * x,
        any_size=True,
        any_shape=True,
    )
    x = A[:30, :2].reshape(3, 4, 5)
    np.testing.assert_array_equal(tuner.load(space, device=device)(x), 2 * x)
    sizes = [(8, 9), [8, 9], np.array([8, 9]), [np.int64(8), 9]]
    assert {space.size(size).text for size in sizes} == {"h=8,w=9"}
    assert {tuner.best(space, device=device, size=size).size.text for size in sizes} == {"h=8,w=9"}


@pytest.fixture(scope="module")
def transpose(device, queue, tmp_path_factory):
    path = tmp_path_factory.mktemp("transpose") / "cltune.db"
    store(path, "transpose", device, "64x64", ({}, 1.0))
    return tuner.load("transpose", queue=queue, db=path)


def test_a_mask_is_never_ignored(transpose):
    masked = np.ma.masked_greater(A, 0.5)
    for call in (
        lambda: transpose(masked),
        lambda: transpose(A, out=masked),
        lambda: transpose.stream(a=masked),
        lambda: tuner.In(masked),
        lambda: tuner.search("transpose", inputs={"a": masked}),
    ):
        with pytest.raises(tuner.RequestError, match="mask"):
            call()
    np.testing.assert_array_equal(transpose(np.ma.array(A)), A.T)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([None], {}, "a cannot be None"),
        (["a.npy"], {}, "a cannot be 'a.npy'"),
        ([[[1, 2], [3]]], {}, "a cannot be read as an array"),
        ([A], {"size": 1.5}, "size cannot be 1.5"),
        ([A], {"out": 3}, "the output out must be"),
        (
            [A],
            {"out": np.lib.stride_tricks.as_strided(A.copy(), A.shape, (0, 4))},
            "must be a writable",
        ),
        ([np.zeros((48, 64, 3), "f4")], {}, "must have (height, width): 2 axes. Pass one channel"),
    ],
)
def test_wrong_arguments_of_a_call_are_named(transpose, arrays, options, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        transpose(*arrays, **options)


@pytest.mark.parametrize("origin", [0, 4096])
@pytest.mark.parametrize("both", [False, True])
def test_an_output_may_be_a_sub_buffer_of_the_input(transpose, queue, origin, both):
    whole = cla.to_device(queue, np.concatenate([A, A]))

    def part(start):
        return cla.Array(
            queue, A.shape, A.dtype, data=whole.base_data.get_sub_region(start, A.nbytes)
        )

    out = transpose(part(0) if both else whole[:64], out=part(origin))
    np.testing.assert_array_equal(out.get(), A.T)


def test_shared_virtual_memory_with_an_offset(transpose, queue, strategies):
    if "svm_coarse" not in strategies:
        pytest.skip("No SVM")
    allocator = cl.tools.SVMAllocator(queue.context, alignment=0, queue=queue)
    stack = cla.to_device(queue, np.stack([A, 2 * A, 3 * A]), allocator=allocator)
    np.testing.assert_array_equal(transpose(stack[1]).get(), 2 * A.T)
    transpose(stack[0], out=stack[2])
    transpose(stack[1], out=stack[1])
    np.testing.assert_array_equal(stack.get(), [A, 2 * A.T, A.T])


def test_device_arrays_get_the_checks_of_host_arrays(transpose, queue):
    def over(flags, nbytes=A.nbytes):
        return cla.Array(queue, A.shape, A.dtype, data=cl.Buffer(queue.context, flags, nbytes))

    a, flags = cla.to_device(queue, A), cl.mem_flags
    for arrays, out, message in [
        (a, over(flags.READ_ONLY), "does not let a kernel write"),
        (over(flags.WRITE_ONLY), None, "does not let a kernel read"),
        (over(flags.READ_WRITE, 256), None, "past the end of its buffer"),
        (cla.to_device(queue, A.astype(">f4")), None, "byte order"),
    ]:
        with pytest.raises(tuner.RequestError, match=message):
            transpose(arrays, out=out)


def test_two_outputs_may_not_share_memory(device, queue, db):
    x = A[0]
    space = tuner.define(
        source="__kernel void two(__global float *a, __global float *b) { *a += 1; *b += 2; }",
        kernel="two",
        args=[tuner.InOut(x), tuner.InOut(x)],
        params={"P": [0]},
        global_size=1,
    )
    store(db, space, device, None, ({}, 1.0))
    two = tuner.load(space, queue=queue)
    for array in (x.copy(), cla.to_device(queue, x)):
        with pytest.raises(tuner.RequestError, match="arg0 and arg1 share memory"):
            two(array, array)


@pytest.mark.soak
def test_a_dtype_whose_fields_are_in_other_places_is_refused(device):
    source = """typedef struct { float mass, charge; } body;
    __kernel void mass(__global const body *x, __global float *y) { y[0] = x->mass + WG; }"""

    def tuned(*names):
        x = np.array([(1, 2)], [(name, "f4") for name in names])
        arguments = [tuner.In(x), tuner.Out(np.empty(1, "f4"))]
        options = {"params": {"WG": [1]}, "global_size": 1, "device": device, "objective": "kernel"}
        return tuner.tune(source=source, kernel="mass", args=arguments, **options)

    with pytest.raises(tuner.RequestError, match="has charge at byte 4, and the dtype at byte 0"):
        tuned("charge", "mass")
    assert tuned("mass", "charge").best.right and tuned("m", "q").best.right
