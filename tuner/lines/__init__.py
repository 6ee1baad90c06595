"""Spaces from one line of OpenCL C: `elementwise`, `reduce` and `stencil`."""
