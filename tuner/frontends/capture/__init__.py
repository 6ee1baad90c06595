"""Reads what the layer has recorded of a program, and makes a space of each of its kernels."""
