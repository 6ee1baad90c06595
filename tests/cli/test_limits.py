"""A file past a limit is refused by that limit, in a process with little memory and CPU time."""

import gzip
import io
import json
import os
import subprocess
import sys
import zipfile

import pytest
from click.testing import CliRunner
from foreign import saved
from support import CLTUNE

import tuner
from tuner.cli.main import main
from tuner.frontends import catalog

TOML = 'source = "kernel void k(global float *y) {}"\nkernel = "k"\nargs = ["y"]\nglobal_size = 1\n'
BUFFERS = '\nbuffers.y = { role = "out", shape = [1] }\n'
HEADER = "block,time_ms\n"
RESULTS = json.dumps({"format": "cltune-results"})


def t1(**configuration):
    kernel = {"Language": "OpenCL"}
    return json.dumps({"ConfigurationSpace": configuration, "KernelSpecification": kernel})


def numbered(pattern, count):
    return "".join(map(pattern.format, range(count)))


def zip_bomb():
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(5):
            archive.writestr(f"{number}.csv", b"\n" * 2**22)
    return packed.getvalue()


SPACES = {
    "key.toml": (lambda: "a." * 30_000 + "a = 1", "limit of 16 parts"),
    "quoted.toml": (lambda: "[" + "'#' . " * 30_000 + "a]", "limit of 16 parts"),
    "million.toml": (lambda: "constraints = [" + '"1",' * 10**6 + "]", "limit of 200,000"),
    "many.toml": (lambda: "constraints = [" + '"1",' * 50_000 + "]", "limit is 1,000"),
    "params.toml": (lambda: TOML + BUFFERS + numbered("params.P{} = [1]\n", 900), "limit is 200"),
    "lists.toml": (
        lambda: TOML + BUFFERS + numbered('params.P{0} = "[{0} for i in range(4000)]"\n', 200),
        "100,000 steps",
    ),
    "options.toml": (lambda: f'{TOML}{BUFFERS}options = "{"x" * 10**6}"', "100,000 characters"),
    "million.json": (lambda: t1(Conditions=[{}] * 10**6), "limit of 200,000"),
    "many.json": (lambda: t1(Conditions=[{}] * 50_000), "limit is 1,000"),
}
IMPORTS = {
    "wide.csv": (lambda: numbered("p{},", 10**5) + "time\n" + "1," * 10**5 + "1", "1,000 columns"),
    "long.csv": (lambda: HEADER + "1,1\n" * 2_000_001, "2,000,000 trials"),
    "blank.gz": (lambda: gzip.compress(b"\n" * 2**24) * 100, "200 times its size"),
    "blank.csv": (lambda: HEADER + "\n" * 10**7, "5,000,000 lines"),
    "bomb.zip": (zip_bomb, "200 times its size"),
    "ragged.json": (lambda: "[" + numbered('{{"p{}": 1}},', 10**5) + "{}]", "1,000 columns"),
    "empty.json": (lambda: "[" + "{}," * 10**6 + "{}]", "100,000 empty entries"),
    "value.json": (lambda: '{"a": "' + "x" * 2**25 + '"}', "16,777,216 characters"),
    "deep.json": (lambda: "[" * 10**6, "nested too deeply"),
    "blank.jsonl": (lambda: RESULTS + "\n" * 10**7, "5,000,000 lines"),
}


def capped(*arguments):
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    command = [*CLTUNE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=env, preexec_fn=cap)


@pytest.mark.soak
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on memory.")
@pytest.mark.parametrize("name", [*SPACES, *IMPORTS])
def test_a_file_past_a_limit_is_refused_by_it(tmp_path, name):
    content, message = {**SPACES, **IMPORTS}[name]
    command = ["best", "--space"] if name in SPACES else ["import"]
    done = capped(*command, saved(tmp_path, name, content()))
    assert done.returncode == 2
    assert message in done.stderr


def test_dots_in_strings_and_comments_are_no_key(tmp_path):
    dots = "a." * 99
    text = f'{TOML}{BUFFERS}# {dots}\nname = \'{dots}\'\ndescription = """\n"\\"{dots}""""\n'
    assert catalog.resolve(saved(tmp_path, "dots.toml", text)).description == f'""{dots}"'


@pytest.mark.soak
def test_includes_that_double_are_refused(tmp_path):
    for number in range(15):
        saved(tmp_path, f"{number}.h", f'#include "{number + 1}.h"\n' * 2)
    text = TOML.replace("kernel void", '#include \\"0.h\\"\\nkernel void') + BUFFERS
    with pytest.raises(tuner.RequestError, match="limit of 10,000 includes"):
        tuner.export(saved(tmp_path, "k.toml", text + "params.P = [1]"), format="cl")


def test_a_lack_of_memory_is_named(monkeypatch):
    def fail(**options):
        raise MemoryError

    monkeypatch.setattr(tuner, "best", fail)
    assert "Error: Out of memory." in CliRunner().invoke(main, ["best", "--space", "add"]).output
