"""Blurs raw 8-bit grey frames from standard input to standard output, in the device's own memory.

ffmpeg -i in.mp4 -f rawvideo -pix_fmt gray - | python frames.py 1080x1920 > blurred.raw
"""

import sys

import numpy as np

import tuner

bell = np.array([1, 4, 6, 4, 1], np.float32) / 16
convolve = tuner.load("convolution")

with convolve.stream(sys.argv[1], "uint8", weights=np.outer(bell, bell)) as stream:
    while True:
        with stream.write() as frame:
            if sys.stdin.buffer.readinto(frame) < frame.nbytes:
                break
        with stream.read() as blurred:
            sys.stdout.buffer.write(blurred)
