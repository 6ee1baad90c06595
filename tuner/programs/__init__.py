"""Unmodified programs: records one through the layer, tunes its kernels, and runs the winners."""
