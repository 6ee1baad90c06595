"""Says why a runtime that is installed offers no device."""

import os
from collections.abc import Sequence

from tuner.system import machine


def explanations(platforms: Sequence[str]) -> list[str]:
    """One for each of these platforms, which list no device."""
    return [_explanation(name) for name in dict.fromkeys(platforms)]


def _explanation(platform: str) -> str:
    if platform == "rusticl":
        enabled = os.environ.get("RUSTICL_ENABLE")
        state = (
            f"RUSTICL_ENABLE={enabled} names no device" if enabled else "RUSTICL_ENABLE is not set"
        )
        return (
            f"Mesa's Rusticl is installed, but {state}. "
            "Set it to radeonsi for an AMD GPU, iris for an Intel GPU, or llvmpipe for the CPU."
        )
    if platform == "Portable Computing Language":
        folder = machine.pocl_cache()
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            return (
                f"PoCL is installed, but cannot write its cache in {folder}. "
                "Set HOME or POCL_CACHE_DIR to a folder that you can write."
            )
        if wanted := os.environ.get("POCL_DEVICES"):
            return f"PoCL is installed, but POCL_DEVICES={wanted} leaves it no device. Unset that."
    remedy = "Check the hardware's driver, and that you may use it."
    return f"{platform} is installed, but has no device. {remedy}"
