"""Reads Kernel Tuner's cache files."""

from collections.abc import Mapping
from typing import Any

from tuner.errors import RequestError
from tuner.exchange.json_stream import JsonStream
from tuner.exchange.sheet import Head, Sheet, failed, free_size, stated
from tuner.space.size import Size

NAME = "Kernel Tuner cache"


def read_cache(stream: JsonStream, header: Mapping[str, Any], sheet: Sheet) -> None:
    names = header["tune_params_keys"]
    for _ in stream.keys():  # noqa: SIM118
        entry = stream.value()
        outcome = (
            failed(str(entry["__error__"])) if entry.get("__error__") else stated(entry["time"])
        )
        sheet.add({name: entry[name] for name in names}, outcome)


def head(header: Mapping[str, Any]) -> Head:
    try:
        size = Size(free_size(header.get("problem_size")), "").text
    except RequestError:
        # It may be "callable", or a formula of the parameters.
        size = ""
    return Head(header.get("kernel_name") or "", header.get("device_name") or "", size=size)
