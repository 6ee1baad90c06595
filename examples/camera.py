"""A camera pipeline of seven stages, with no kernel written by hand. It needs OpenCV to compare."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cv2
import numpy as np
from skimage import data

import tuner

Stages = dict[str, Callable[[np.ndarray], np.ndarray]]

GREY = "out = (77 * c[y,x,0] + 150 * c[y,x,1] + 29 * c[y,x,2] + 128) >> 8"
SOBEL = """
    int down = u[1,-1] + 2 * u[1,0] + u[1,1] - u[-1,-1] - 2 * u[-1,0] - u[-1,1];
    int across = u[-1,1] + 2 * u[0,1] + u[1,1] - u[-1,-1] - 2 * u[0,-1] - u[1,-1];
    out = min(abs(down) + abs(across), 255);
"""
DILATE = """
    uchar above = max(max(u[-1,-1], u[-1,0]), u[-1,1]);
    uchar beside = max(max(u[0,-1], u), u[0,1]);
    uchar below = max(max(u[1,-1], u[1,0]), u[1,1]);
    out = max(max(above, beside), below);
"""
HALVE = "out = (u[2*y,2*x] + u[2*y,2*x+1] + u[2*y+1,2*x] + u[2*y+1,2*x+1] + 2) >> 2"
BELL, LEVEL = np.float32([1, 4, 6, 4, 1]) / 16, 60

# Each stage's space, and the name of its image.
SPACES = {
    "grey": (tuner.elementwise(GREY, index="y,x"), "c"),
    "blur": ("separable", "image"),
    "gradient": (tuner.stencil(SOBEL, border="mirror"), "u"),
    "threshold": (tuner.elementwise("out = u > level ? 255 : 0", scalars={"level": LEVEL}), "u"),
    "dilate": (tuner.stencil(DILATE), "u"),
    "halve": (tuner.elementwise(HALVE, index="y,x"), "u"),
    "histogram": ("histogram", "a"),
}


def with_cltune(frame: np.ndarray, trials: int = 0, **settings: Any) -> Stages:
    """Each stage as a function of an image. With `trials`, it is first searched on this frame."""
    half = (frame.shape[0] // 2, frame.shape[1] // 2)
    # What a stage takes beside its image: more inputs, a search's size, and a call's keywords.
    weights = {"blur": {"along_y": BELL, "along_x": BELL}}
    sizes = {"blur": "border=mirror", "halve": half}
    keywords = {"blur": {"border": "mirror", **weights["blur"]}, "halve": {"shape": half}}
    stages: Stages = {}
    image = frame
    for name, (space, first) in SPACES.items():
        if trials:
            inputs, size = {first: image, **weights.get(name, {})}, sizes.get(name)
            print(tuner.search(space, size=size, inputs=inputs, trials=trials, **settings))
        stages[name] = partial(tuner.load(space, **settings), **keywords.get(name, {}))
        image = stages[name](image)
    return stages


def sobel(image: np.ndarray) -> np.ndarray:
    across, down = cv2.spatialGradient(image)
    return cv2.add(cv2.convertScaleAbs(across), cv2.convertScaleAbs(down))


WITH_OPENCV: Stages = {
    "grey": lambda frame: cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY),
    "blur": lambda image: cv2.GaussianBlur(image, (5, 5), 0),
    "gradient": sobel,
    "threshold": lambda image: cv2.threshold(image, LEVEL, 255, cv2.THRESH_BINARY)[1],
    "dilate": lambda image: cv2.dilate(image, np.ones((3, 3), np.uint8)),
    "halve": lambda image: cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA),
    "histogram": lambda image: cv2.calcHist([image], [0], None, [256], [0, 256]).ravel(),
}


def photograph() -> np.ndarray:
    return cv2.resize(data.astronaut(), (1920, 1080), interpolation=cv2.INTER_CUBIC)


def compare(stages: Stages, image: np.ndarray) -> None:
    """Gives both the same input at each stage, because a threshold would magnify one level."""
    for name, stage in stages.items():
        image, expected = stage(image), WITH_OPENCV[name](image)
        apart = np.abs(image.astype(float) - expected).max()
        print(f"{name}: {image.dtype} {image.shape}, at most {apart:.0f} from OpenCV")
        assert apart <= 1


if __name__ == "__main__":
    frame = photograph()
    compare(with_cltune(frame, trials=4), frame)
