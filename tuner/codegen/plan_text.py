"""Writes a plan as a C header, as OpenCL C, or as JSON."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from mako.lookup import TemplateLookup

from tuner import folders
from tuner.codegen import c_text
from tuner.opencl.program import CHANNEL_TYPES
from tuner.opencl.runner import queue_count
from tuner.runtime.query import Found, Query
from tuner.space.plan import Argument, BufferPlan, Image, LocalBytes, Plan
from tuner.trial import describe


def as_header(query: Query, found: Found, plan: Plan, prefix: str) -> str:
    overlap = plan.overlap
    parts = list(dict.fromkeys(c.plan for c in overlap.chunks)) if overlap else [plan]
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
        kernels=list(dict.fromkeys(launch.kernel for part in parts for launch in part.launches)),
        images=list(dict.fromkeys(buffer for part in parts for buffer in part.images.values())),
        channels=CHANNEL_TYPES,
        Image=Image,
        LocalBytes=LocalBytes,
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
        lines.append(f"Launch {launch.kernel}({arguments}) with {grid}")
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
                "args": [*map(_as_data, launch.args)],
                "global_size": launch.global_size,
                "local_size": launch.local_size,
            }
            for launch in plan.launches
        ],
    }


def _as_data(argument: Argument) -> dict[str, Any]:
    if isinstance(argument, np.generic):
        plain = argument.dtype.kind in "biuf" and np.isfinite(argument)
        value = {"value": argument.item()} if plain else {"hex": argument.tobytes().hex()}
        return {"dtype": str(argument.dtype), **value}
    if isinstance(argument, LocalBytes):
        return {"local_bytes": argument.nbytes}
    return {"image": argument.name} if isinstance(argument, Image) else {"buffer": argument}


def _in_words(argument: Argument) -> str:
    if isinstance(argument, LocalBytes):
        return f"{argument.nbytes} local bytes"
    return f"{argument.name} as an image" if isinstance(argument, Image) else str(argument)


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
