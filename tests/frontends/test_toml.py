"""Spaces in TOML files."""

import inspect
import re
import shutil

import numpy as np
import pytest
from calls import in_python
from support import DATA, cltune, statuses

import tuner
from tuner.frontends import catalog, toml_file
from tuner.frontends.document import ValueLists
from tuner.frontends.file_data import Comparison, Comparisons
from tuner.space.c_types import Types

SHIFT = (DATA / "shift.toml").read_text()
OPTIONS = {"objective": "kernel", "trials": 9}


@pytest.fixture
def written(tmp_path):
    shutil.copy(DATA / "shift.cl", tmp_path)

    def write(text, name="space.toml", **options):
        (tmp_path / name).write_text(text, **options)
        return tmp_path / name

    return write


def test_a_file_is_tuned_against_its_reference_kernel_and_called(device):
    result = tuner.search(DATA / "shift.toml", device=device, **OPTIONS)
    # Noise can make one of the two right configs `slow`.
    assert {(x.config["FAULT"], x.right) for x in result.trials} == {(1, False), (0, True)}
    assert statuses(result, "FAULT")[1] == "wrong"
    assert {trial.config["WG"] for trial in result.trials} == {16, 32}
    x, by = np.arange(5, dtype=np.float32), np.array([4, 4, 0, 1, 2], np.int32)
    got = tuner.load(str(DATA / "shift.toml"), device=device)(x, by, a=10)
    assert got.tolist() == [40, 40, 0, 10, 20]


def test_every_argument_of_a_space_has_a_key_or_a_reason():
    for declaration in (tuner.Space, tuner.define):
        names = inspect.signature(declaration).parameters.keys()
        assert names <= {*toml_file._TOP, *toml_file._ONLY_IN_PYTHON}


def test_a_file_as_windows_saves_it_is_the_same_space(written):
    clean = catalog.resolve(written(SHIFT))
    saved = catalog.resolve(written(SHIFT, "SPACE.TOML", encoding="utf-8-sig", newline="\r\n"))
    assert (saved.fingerprint, saved.params) == (clean.fingerprint, clean.params)


FILES = """
source = "shift.cl"
kernel = "shift"
args = ["y", "x", "by", "float32(3)", "int32(500)"]
global_size = 500
params.FAULT = [1, 0]
buffers.y = { role = "out", expected = "y.npy", dtype = "float32" }
buffers.x = { role = "in", data = "x.npy" }
buffers.by = { role = "in", data = "by.bin", dtype = "int32" }
"""


def test_data_and_expected_outputs_come_from_files(device, written, tmp_path):
    rng = np.random.default_rng(0)
    x, by = rng.random(70, np.float32), rng.integers(70, size=500, dtype=np.int32)
    np.save(tmp_path / "x.npy", x.astype(">f4"))
    np.save(tmp_path / "y.npy", 3.0 * x[by].astype(float))
    by.tofile(tmp_path / "by.bin")
    path = written(FILES)
    result = tuner.search(path, device=device, **OPTIONS)
    assert statuses(result, "FAULT") == {1: "wrong", 0: "ok"}
    with pytest.raises(tuner.RequestError, match="hold only for its own inputs"):
        tuner.search(path, device=device, inputs={"x": x})
    np.save(tmp_path / "y.npy", np.ones(500, np.float32))
    with pytest.warns(RuntimeWarning), pytest.raises(tuner.NotTunedError, match="should be from"):
        tuner.load(path, device=device)(x, by)


KEEP = """
source = '''
typedef struct { uchar tag; float2 at; } Hit;
__kernel void keep(__global const int *x, __global Hit *hits, __global int *count, Hit like, int n)
{
    const int i = BACKWARDS ? n - 1 - get_global_id(0) : get_global_id(0);
    if (x[i] % 3 == FAULT) {
        like.at.x = x[i];
        hits[atomic_inc(count)] = like;
    }
}'''
kernel = "keep"
args = ["x", "hits", "count", { dtype = "Hit", value = { tag = 7, at = [0, 0.5] } }, "n"]
global_size = "n"
params = { BACKWARDS = [0, 1], FAULT = [0, 1] }
dims.n = 300
structs.Hit = { tag = "uchar", at = "float2" }
buffers.x = { role = "in", shape = "n", dtype = "int32", fill = "i * 7" }
buffers.hits = { role = "out", shape = "n", dtype = "Hit", unordered = true, length = "count" }
buffers.count = { role = "inout", shape = 1, dtype = "int32", fill = 0 }
"""


def test_a_compaction_of_structs_in_any_order(device, written):
    result = tuner.search(written(KEEP), device=device, **OPTIONS)
    assert len(result.trials) == 4
    assert all(trial.right != trial.config["FAULT"] for trial in result.trials)


def test_an_empty_compaction_does_not_match_the_expected_values():
    comparisons = Comparisons((Comparison(is_unordered=True, length=1), Comparison()))
    kept, wanted = np.array([3, 1, 9]), np.array([1, 3])
    verdicts = [comparisons((kept, np.array([n])), (wanted, None)) for n in range(4)]
    assert verdicts == [False, False, True, False]


LAUNCHES = """
source = '''
__kernel void spread(__read_only image2d_t from, sampler_t edges, __global TYPE *to, int w)
{
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    to[at.y * w + at.x] = read_imagef(from, edges, at + (int2)(1, 0)).w;
}
__kernel void grow(__global TYPE *a, __global TYPE *b, __local float *room, __global int *none)
{
    b[get_global_id(0)] = a[get_global_id(0)] * 2 + (none != 0);
}'''
any_size = true
dims = { h = 4, w = 6 }
params.TYPE = ["float"]
default_config.TYPE = "'float' if h else 'double'"
scalars.steps = { dtype = "int32", default = 3 }
buffers.picture = { role = "in", shape = ["h", "w", 4] }
buffers.first = { role = "scratch", shape = "h * w" }
buffers.last = { role = "out", shape = "h * w" }

[[launches]]
kernel = "spread"
args = [{ image = "picture" }, { sampler = "clamp_to_edge" }, "first", "w"]
global_size = ["w", "h"]

[[launches]]
kernel = "grow"
args = ["first", "last", { local = 64 }, "NULL"]
global_size = "h * w"
repeat = "steps"
swap = ["first", "last"]
"""


def test_launches_with_images_swaps_and_null(device, queue, written):
    picture = np.random.default_rng(0).random((4, 6, 4), np.float32)
    rounds = [{"picture": picture, "steps": steps} for steps in (0, 3, 4)]
    space = catalog.resolve(written(LAUNCHES))
    assert tuner.best(space, device=device).config["TYPE"] == "float"
    for _, given, got in in_python(space, queue, device, ["copy"], rounds):
        expected = picture[:, [1, 2, 3, 4, 5, 5], 3].ravel() * 2 ** given["steps"]
        np.testing.assert_array_equal(got, expected)


def test_a_struct_is_laid_out_as_in_opencl():
    types = Types()
    types.add_struct("Inner", {"a": "char", "b": "short[3]"})
    types.add_struct("Outer", {"a": "uchar", "b": "float3", "c": "Inner[2]", "d": "int8x2"})
    outer = types.dtype("Outer")
    assert ([outer.fields[name][1] for name in "abcd"], outer.itemsize) == ([0, 16, 32, 48], 64)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            'global_size = "n"',
            'globalsize = "n"',
            "globalsize is unknown. Did you mean 'global_size'?",
        ),
        ('kernel = "shift"\n', "", "kernel is missing. Give the kernel's name."),
        ("source =", "template =", "template cannot be in a TOML file. A Mako template is code."),
        ("shift.cl", "lost.cl", "Cannot read"),
        ("shift.cl", "C:\\Users\\shift.cl", "line 1, column"),
        ("FAULT = [1, 0]", 'constraints = ["1"]', "params.constraints is in the wrong place"),
        ("default = 2", "rtol = 0.1", "scalars.a.rtol is in the wrong place"),
        (
            "default = 2",
            'default = "two"',
            "scalars.a: Its default cannot be 'two'. Give a number.",
        ),
        ('role = "out"', 'role = "output"', "buffers.y.role cannot be 'output'. Give one of 'in',"),
        ('"out", shape = ["n"]', '"out"', "buffers.y.shape is missing"),
        (
            '"out", shape = ["n"]',
            '"out", shape = ["m"]',
            "The shape of y asks for unknown name 'm'",
        ),
        ('"out",', '"out", fill = 0,', "buffers.y.fill does not go with the role out"),
        ('"int"', '"integer"', "buffers.by.dtype: 'integer' is no type"),
        ("(i + 1) % n", "j", "buffers.by.fill asks for unknown name 'j'"),
        ("(i + 1) % n", "__import__('os').getpid()", "buffers.by.fill has `__import__"),
        ('fill = "(i + 1) % n"', 'data = "shift.cl.npy"', "buffers.by.data: Cannot read"),
        ('"a", "n"]', '2.0, "n"]', "args[3] cannot be 2.0. Give a name, a typed number"),
        ('"a", "n"]', '{ sampler = "wrap" }, "n"]', "args[3]: addressing of Sampler cannot be"),
        ("range(4, 8)", "range(10**9)", "params.WG raised OverflowError"),
        ("n = 1000", "n = 1e3", "dims cannot be {'n': 1000.0}"),
        ("WG <= most", "WG && most", "constraint 1 is 'WG && most', which cannot be read"),
        ('kernel = "plain"\n', "", "reference.kernel is missing"),
        ("local_size = 1", 'local_size = "GW"', "reference: local_size of plain asks for unknown"),
    ],
)
def test_a_mistake_is_reported_with_its_key(written, old, new, message):
    assert SHIFT.count(old) == 1
    with pytest.raises(tuner.RequestError, match=rf"space\.toml: .*{re.escape(message)}") as caught:
        catalog.resolve(written(SHIFT.replace(old, new)))
    assert ("toml: reference" in str(caught.value)) == message.startswith("reference")


def test_the_command_names_a_missing_file_and_a_bare_kernel():
    assert "There is no file lost.toml" in cltune("search", "--space", "lost.toml", status=2).stderr
    assert "cltune init" in cltune("search", "--space", DATA / "shift.cl", status=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2] + list(range(32, 129, 32))",
        "[a * b for a in (1, 2) for b in range(a, 6) if b % 2]",
        "sorted({2**i % 5 for i in range(9)})",
        "[*range(3), -1.5, 'x', True, pow(2, 5)]",
        "tuple(min(i, 3) for i in [5, 1])",
    ],
)
def test_a_list_of_values_means_what_it_does_in_python(text):
    assert set(ValueLists({}).evaluate("it", text)) == set(eval(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("range(10**12)", "over 4,096 values"),
        ("[i for i in range(10**12) if i < 0]", "over 100,000 steps"),
        ("[1] * 10**9", "which is no list"),
        ("[9**9**9]", "the power is too large"),
        ("[x.real for x in [1]]", "not allowed"),
        ("[open('f')]", "not allowed"),
        ("().__class__.__bases__", "which is no list"),
        ("range(1, 5, 0)", "cannot be evaluated"),
        ("[[1, 2]]", "a value that is a list"),
    ],
)
def test_a_list_of_values_runs_nothing_and_has_limits(text, message):
    with pytest.raises(tuner.RequestError, match=message):
        ValueLists({}).evaluate("it", text)
