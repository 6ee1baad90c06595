"""Parameters, constraints, sizes and rendering: turns a config into a plan. No OpenCL."""
