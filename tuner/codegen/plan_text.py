"""Writes a plan as a C header, as OpenCL C, or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from mako.lookup import TemplateLookup

from tuner import folders
from tuner.codegen import c_text
from tuner.opencl.runner import queue_count
from tuner.runtime.query import Found, Query
from tuner.space import plan as plan_types
from tuner.space.formula import Formula
from tuner.space.images import image_format
from tuner.space.plan import Argument, BufferPlan, Choice, ImagePlan, LocalBytes, Plan, SamplerPlan
from tuner.space.source import read_source
from tuner.trial import describe


def as_header(query: Query, found: Found, plan: Plan, prefix: str) -> str:
    overlap = plan.overlap
    parts = list({len(c.rows): c.plan for c in overlap.chunks}.values()) if overlap else [plan]
    launches = [launch for part in parts for launch in part.launches]
    arguments = [argument for launch in launches for argument in launch.args]
    capacities = _capacities(parts)
    strategies = list(dict.fromkeys(map(plan.memory, capacities)))
    shared = [buffer for buffer in plan.buffers if buffer.role != "scratch"]
    cut = overlap.cut if overlap else ()
    lookup = TemplateLookup([str(folders.TEMPLATES / "host")], strict_undefined=True)
    text: str = lookup.get_template("header.h.mako").render(
        p=prefix,
        P=prefix.upper(),
        TRY=f"{prefix.upper()}_TRY",
        c=c_text,
        summary=_summary(query, found),
        dims=query.size.dims,
        plan=plan,
        parts=parts,
        overlap=overlap,
        shared=shared,
        cut=cut,
        merged=[b for b in shared if overlap and b.is_output and b.name not in cut],
        capacities=capacities,
        place={buffer.name: number for number, buffer in enumerate(capacities)},
        used_strategies=strategies,
        has_svm=any(name.startswith("svm") for name in strategies),
        alignment=plan.alignment,
        lanes=queue_count(len(overlap.chunks)) if overlap else 1,
        kernels=list(dict.fromkeys(launch.kernel for launch in launches)),
        images=list(dict.fromkeys(pair for part in parts for pair in part.images.items())),
        image_format=image_format,
        samplers=list(dict.fromkeys(each for each in arguments if isinstance(each, SamplerPlan))),
        arithmetic=""
        if plan.is_plain
        else read_source(folders.TEMPLATES / "host" / "arithmetic.h"),
        plan_types=plan_types,
    )
    return text


def _capacities(parts: Sequence[Plan]) -> list[BufferPlan]:
    """Returns each buffer at the largest size that any chunk needs."""
    every = [buffer for part in parts for buffer in part.buffers]
    names = dict.fromkeys(buffer.name for buffer in every)
    return [max((b for b in every if b.name == name), key=lambda b: b.nbytes) for name in names]


def as_kernel(query: Query, found: Found, plan: Plan) -> str:
    lines = _summary(query, found)
    lines += [f"Build options: {' '.join(plan.options)}"] * bool(plan.options)
    for buffer in (buffer for buffer in plan.buffers if buffer.role == "scratch"):
        zeros = ", zeros at first" if buffer.zeroed else ""
        lines.append(f"Scratch buffer {buffer.name}: {buffer.nbytes} bytes{zeros}")
    for launch in plan.launches:
        arguments = ", ".join(map(_in_words, launch.args))
        grid = f"global size {launch.global_size}, local size {launch.local_size or 'any'}"
        times = "" if launch.repeat == 1 else f", {_in_words(launch.repeat)} times"
        lines.append(f"Launch {launch.kernel}({arguments}) with {grid}{times}")
    return "".join(f"// {c_text.comment(line)}\n" for line in lines) + "\n" + plan.source


def as_json(query: Query, found: Found, plan: Plan) -> str:
    document = {
        "space": query.space.name,
        "device": query.device.name,
        "size": query.size.dims,
        "dtype": query.size.dtype,
        **{name: getattr(found, name) for name in ("config", "match", "outdated", "tuned_on")},
        "source": plan.source,
        "options": plan.options,
        "alignment": plan.alignment,
        "scalars": {name: _as_data(value, plan) for name, value in plan.scalars.items()},
        **_geometry(plan),
        "overlap": plan.overlap
        and {
            "cut": plan.overlap.cut,
            "combine": plan.overlap.combine,
            "chunks": [
                {
                    "rows": [chunk.rows.start, chunk.rows.stop],
                    "kept": [chunk.kept.start, chunk.kept.stop],
                    **_geometry(chunk.plan),
                }
                for chunk in plan.overlap.chunks
            ],
        },
    }
    return json.dumps(document, indent=2) + "\n"


def _geometry(plan: Plan) -> dict[str, Any]:
    return {
        "buffers": [
            {
                "name": buffer.name,
                "role": buffer.role,
                "shape": buffer.shape,
                "dtype": str(buffer.dtype),
                "memory": plan.memory(buffer),
                "zeroed": buffer.zeroed,
            }
            for buffer in plan.buffers
        ],
        "launches": [
            {
                "kernel": launch.kernel,
                "args": [_as_data(argument, plan) for argument in launch.args],
                "global_size": launch.global_size,
                "local_size": launch.local_size,
                "repeat": getattr(launch.repeat, "text", launch.repeat),
            }
            for launch in plan.launches
        ],
    }


def _as_data(argument: Argument, plan: Plan) -> dict[str, Any]:
    if isinstance(argument, np.generic):
        plain = argument.dtype.kind in "biuf" and np.isfinite(argument)
        value = {"value": argument.item()} if plain else {"hex": argument.tobytes().hex()}
        return {"dtype": str(argument.dtype), **value}
    if isinstance(argument, LocalBytes):
        return {"local_bytes": argument.nbytes}
    if isinstance(argument, ImagePlan):
        form = image_format(argument, plan.images[argument])._asdict()
        return {"image": argument.name, **form, "loads": argument.loads, "stores": argument.stores}
    if isinstance(argument, SamplerPlan):
        return {"sampler": asdict(argument)}
    if isinstance(argument, Formula):
        return {"dtype": str(argument(plan.scalars).dtype), "expression": argument.text}
    if isinstance(argument, Choice):
        options = [_as_data(option, plan) for option in argument.options]
        return {"options": options, "index": argument.index.text}
    return {"buffer": argument}


def _in_words(argument: Argument | int) -> str:
    if isinstance(argument, LocalBytes):
        return f"{argument.nbytes} local bytes"
    if isinstance(argument, ImagePlan):
        return f"{argument.name} as an image"
    if isinstance(argument, Choice):
        return f"[{', '.join(map(_in_words, argument.options))}][{argument.index.text}]"
    if isinstance(argument, SamplerPlan):
        coordinates = "normalized " * argument.normalized
        return f"a {coordinates}sampler with {argument.addressing} and {argument.filter}"
    return "NULL" if argument is None else getattr(argument, "text", str(argument))


def _summary(query: Query, found: Found) -> list[str]:
    origin = (
        f"tuned for {found.rule or found.size} on {found.tuned_on}"
        if found.tuned_on
        else "not tuned"
    )
    return [
        f"{query.space.name} for {query.device}, written by cltune.",
        f"Valid only for {query.size}.",
        f"Config: {describe(found.config)}",
        f"Match: {found.match}{', outdated' if found.outdated else ''}; {origin}.",
    ]
