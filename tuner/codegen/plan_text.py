"""Writes a plan as a C header, as OpenCL C, or as JSON."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np

from tuner.codegen import c_text, sections
from tuner.codegen.header import header_text
from tuner.codegen.programs import self_contained
from tuner.expr.formula import Formula
from tuner.runtime.query import Found, Query
from tuner.space.c_types import image_format
from tuner.space.plan import (
    GROUP_ITERATION,
    Argument,
    Choice,
    ImagePlan,
    LocalBytes,
    Plan,
    SamplerPlan,
)
from tuner.trial import Config, describe


def as_header(query: Query, found: Found, prefix: str, plain: Config | None = None) -> str:
    section = sections.of_one_config(query, found, prefix, summary(query, found), plain)
    return header_text(prefix, [section])


def as_kernel(query: Query, found: Found, plan: Plan) -> str:
    space = query.space
    # A rewritten kernel has no size in its source, and says itself how to launch it at any size.
    takes_any_size = bool(space.rewriter and space.any_size and not space.has_fixed_size)
    lines = summary(query, found, takes_any_size)
    if plan.options:
        lines.append(f"Build options: {' '.join(plan.options)}")
    for buffer in (buffer for buffer in plan.buffers if buffer.role == "scratch"):
        zeros = ", zeros at first" if buffer.zeroed else ""
        lines.append(f"Scratch buffer {buffer.name}: {buffer.nbytes} bytes{zeros}")
    for launch in plan.launches:
        if plan.group and launch is plan.group[0]:
            steps = _in_words(launch.group_repeat)
            lines.append(f"Repeat all that follows {steps} times, counted by {GROUP_ITERATION}:")
        arguments = ", ".join(map(_in_words, launch.args))
        grid = f"global size {launch.global_size}, local size {launch.local_size or 'any'}"
        times = "" if launch.repeat == 1 else f", {_in_words(launch.repeat)} times"
        lines.append(f"Launch {launch.kernel}({arguments}) with {grid}{times}")
        counts = [len(rule.args) for rule in space.launches if rule.kernel == launch.kernel]
        if space.rewriter and counts and (added := launch.args[min(counts) :]):
            lengths = " x ".join(map(_in_words, added))
            lines.append(
                f"The last arguments are new. Pass your old global size, here {lengths}. "
                "If you rounded it up to a multiple of your local size, pass the rounded size."
            )
    comments = "".join(f"// {c_text.comment(line)}\n" for line in lines)
    return f"{comments}\n{self_contained(plan.source)}"


def as_json(query: Query, found: Found, plan: Plan) -> str:
    document = {
        "space": query.space.name,
        "device": query.device.name,
        "size": query.size.dims,
        "dtype": query.size.dtype,
        **{name: getattr(found, name) for name in ("config", "match", "outdated", "tuned_on")},
        "source": self_contained(plan.source),
        "options": plan.options,
        "alignment": plan.alignment,
        "scalars": {name: _as_data(plan.scalars[name], plan) for name in query.space.scalars},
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
                "group_repeat": getattr(launch.group_repeat, "text", launch.group_repeat),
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
        return {**_as_data(argument(plan.scalars), plan), "expression": argument.text}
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
        coordinates = "normalized " if argument.normalized else ""
        return f"a {coordinates}sampler with {argument.addressing} and {argument.filter}"
    return "NULL" if argument is None else getattr(argument, "text", str(argument))


def summary(query: Query, found: Found, takes_any_size: bool = False) -> list[str]:
    origin = "Not tuned"
    if found.tuned_on:
        source = ", before the source changed" if found.outdated else ""
        origin = f"Tuned for {found.rule or found.size} on {found.tuned_on}{source}"
    return [
        f"{query.space.name} for {query.device}, written by cltune.",
        f"{'The launch numbers below are' if takes_any_size else 'Valid only'} for {query.size}.",
        f"Config: {describe(found.config)}",
        f"{origin} (match: {found.match}).",
    ]
