"""Builds programs, as C and as C++, against a header for one size and one for any size."""

import subprocess

from common import DAMP, HERE, cltune

cltune("export --device cpu --space convolution --size 24x40x3 --out convolution.h")
cltune("export --device all --size any --name fade --out fade.h --space", DAMP)
for source in ("blur.c", "fade.c"):
    for compiler in (["cc", "-std=c99"], ["c++", "-x", "c++"]):
        subprocess.run([*compiler, "-I.", HERE / source, "-o", "program", "-lOpenCL"], check=True)
        subprocess.run(["./program"], check=True)
