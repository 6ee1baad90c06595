"""A camera pipeline of seven stages, with no kernel written by hand. It needs OpenCV to compare."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from skimage import data

import tuner

Stages = dict[str, Callable[[np.ndarray], np.ndarray]]

GREY = "out = (77 * c[y,x,0] + 150 * c[y,x,1] + 29 * c[y,x,2] + 128) >> 8"
SOBEL = """
    short down = u[1,-1] + 2 * u[1,0] + u[1,1] - u[-1,-1] - 2 * u[-1,0] - u[-1,1];
    short across = u[-1,1] + 2 * u[0,1] + u[1,1] - u[-1,-1] - 2 * u[0,-1] - u[1,-1];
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

SPACES = {
    "grey": tuner.elementwise(GREY, index="y,x"),
    "blur": "separable",
    "gradient": tuner.stencil(SOBEL, border="mirror"),
    "threshold": tuner.elementwise("out = u > level ? 255 : 0", scalars={"level": LEVEL}),
    "dilate": tuner.stencil(DILATE),
    "halve": tuner.elementwise(HALVE, index="y,x"),
    "histogram": "histogram",
}


def with_cltune(frame: np.ndarray, trials: int = 0, **settings: Any) -> Stages:
    """Each stage as a function of an image. With `trials`, a search comes first."""
    height, width, _ = frame.shape
    half = (height // 2, width // 2)
    sizes = {"blur": f"{height}x{width}x5,border=mirror", "halve": half, "histogram": half}
    stages: Stages = {}
    for name, space in SPACES.items():
        if trials:
            size = sizes.get(name, (height, width))
            print(tuner.search(space, size=size, dtype="uint8", trials=trials, **settings))
        stages[name] = tuner.load(space, **settings)
    blur, halve = stages["blur"], stages["halve"]
    stages["blur"] = lambda image: blur(image, BELL, BELL, border="mirror")
    stages["halve"] = lambda image: halve(image, shape=half)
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
