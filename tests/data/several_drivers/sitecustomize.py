"""On PYTHONPATH, this lists each of PoCL's devices under a platform of its own, in workers too.

PRETEND_DEVICES has the facts of each. A device with `"builds": false` compiles nothing.
"""

import json
import os
from types import SimpleNamespace

import pyopencl as cl

LISTED = json.loads(os.environ["PRETEND_DEVICES"])
os.environ["POCL_DEVICES"] = " ".join(["pthread"] * len(LISTED))
real_platforms, real_build = cl.get_platforms, cl.Program.build


def handles():
    return next(p for p in real_platforms() if p.name.startswith("Portable")).get_devices()


def facts_of(handle):
    return LISTED[handles().index(handle)]


def platform_of(handle):
    facts = facts_of(handle)
    return SimpleNamespace(
        name=facts["platform"],
        vendor=facts["platform"],
        version=facts.get("platform_version", "OpenCL 3.0 "),
        get_devices=lambda: [handle],
        _get_cl_version=lambda: (3, 0),
    )


def pretend(fact):
    real = getattr(cl.Device, fact).fget
    setattr(cl.Device, fact, property(lambda handle: facts_of(handle).get(fact, real(handle))))


def build(program, *arguments, **options):
    if not facts_of(program._context.devices[0]).get("builds", True):
        program._source = "#error libclc is missing"
    return real_build(program, *arguments, **options)


for fact in {fact for facts in LISTED for fact in facts} - {"platform"}:
    if hasattr(cl.Device, fact):
        pretend(fact)
cl.Device.platform = property(platform_of)
cl.get_platforms = lambda: [platform_of(handle) for handle in handles()]
cl.Program.build = build
