"""Reads OpenCL C: preprocesses it, parses it, infers its types and prints it."""
