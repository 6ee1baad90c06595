"""Parameters, constraints, sizes and rendering: config to plan. No OpenCL."""
