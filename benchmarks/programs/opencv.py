"""OpenCV's functions on a `UMat`. Run it as `python opencv.py OUTPUT`. The output is bytes."""

import os
import sys
from pathlib import Path

import numpy as np

# Without this, OpenCV takes only a GPU.
os.environ.setdefault("OPENCV_OPENCL_DEVICE", ":CPU:")
import cv2

rng = np.random.default_rng(0)
coarse = rng.integers(0, 256, (45, 80, 3), np.uint8)
frame = np.kron(coarse, np.ones((16, 16, 1), np.uint8)) ^ rng.integers(0, 32, (720, 1280, 3), "u1")
turn = cv2.getRotationMatrix2D((640, 360), 10, 1)
for number in range(10):
    grey = cv2.cvtColor(cv2.UMat(np.roll(frame, number, 1)), cv2.COLOR_BGR2GRAY)
    soft = cv2.medianBlur(cv2.GaussianBlur(grey, (7, 7), 0), 3)
    edges = cv2.convertScaleAbs(cv2.Sobel(soft, cv2.CV_16S, 1, 0))
    thick = cv2.dilate(cv2.threshold(edges, 60, 255, cv2.THRESH_BINARY)[1], np.ones((5, 5), "u1"))
    turned = cv2.warpAffine(cv2.addWeighted(grey, 0.5, thick, 0.5, 0), turn, (1280, 720))
    result = cv2.resize(turned, (800, 450)).get()
Path(sys.argv[1]).write_bytes(result.tobytes())
print("OpenCL is", "on" if cv2.ocl.useOpenCL() else "off")
