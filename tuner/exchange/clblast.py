"""Reads the JSON of CLBlast's tuners, and of the C++ library CLTune from which it derives."""

from collections.abc import Iterable, Mapping
from typing import Any

from tuner.exchange.sheet import Head, Sheet, stated
from tuner.hardware import kinds
from tuner.hardware.identity import Facts, model_name
from tuner.store.records import StoredSearch

NAME = "CLBlast or CLTune JSON"

_DTYPES = {
    "16": "float16",
    "32": "float32",
    "64": "float64",
    "3232": "complex64",
    "6464": "complex128",
}
_FACTORS = ("arg_alpha", "arg_beta")


class Results:
    def __init__(self, entries: Iterable[Mapping[str, Any]]) -> None:
        self._sheet, self._kernels = Sheet(), []
        for entry in entries:
            self._kernels.append(str(entry.get("kernel", "")))
            self._sheet.add(entry["parameters"], stated(entry["time"]))

    def search(self, header: Mapping[str, Any]) -> StoredSearch:
        sheet, said = self._sheet, {key: str(text) for key, text in header.items()}
        if len(set(self._kernels)) > 1:
            # Several kernels compete for one job, so the kernel is one more parameter.
            sheet.names = ("kernel", *sheet.names)
            sheet.values = [(k, *row) for k, row in zip(self._kernels, sheet.values, strict=True)]
        chip = said.get("clblast_device_architecture", "")
        facts = Facts(said.get("device"), compute_capability=chip[2:] if chip[:2] == "SM" else None)
        lengths = {
            key[4:]: n for key, n in said.items() if key[:4] == "arg_" and key not in _FACTORS
        }
        head = Head(
            space=said.get("kernel_family") or said.get("sample") or self._kernels[0],
            # ROCm names the chip alone, where CLBlast finds the board.
            device=said.get("clblast_device_name", "") if chip == facts.name else model_name(facts),
            vendor=said.get("device_vendor") or said.get("vendor", ""),
            architecture=kinds.architecture(facts) if facts.compute_capability else chip,
            driver=said.get("platform_version", "").split("  ")[0],
            size=",".join(f"{name}={n}" for name, n in lengths.items() if n.isdecimal() and int(n)),
            dtype=_DTYPES.get(said.get("precision", ""), ""),
        )
        return sheet.search(head)
