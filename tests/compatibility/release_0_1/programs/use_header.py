"""Builds blur.c, as C and as C++, against a header of today's, and runs it."""

import subprocess

from common import HERE, cltune

cltune("export --device cpu --space convolution --size 24x40x3 --out convolution.h")
for compiler in (["cc", "-std=c99"], ["c++", "-x", "c++"]):
    subprocess.run([*compiler, "-I.", HERE / "blur.c", "-o", "blur", "-lOpenCL"], check=True)
    subprocess.run(["./blur"], check=True)
