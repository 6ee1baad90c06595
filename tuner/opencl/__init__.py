"""Devices, memory strategies and running a plan. The only importer of pyopencl."""
