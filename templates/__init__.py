"""Mako templates of kernels."""
