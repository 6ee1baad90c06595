"""Microbenchmarks of a device and its memory."""
