"""Spaces from one line of OpenCL C: `elementwise`, `reduce` and `stencil`.

`line` finds the inputs, outputs and offsets. At a size's types, `lowering` rewrites the tree so
that C defines every result, and `typed_line` gives each output its type. `guards` keeps each
subscript inside its array, where `bounds` cannot prove that. `line_code` prints it all for the
templates, on a CPU also for vectors. The reference runs the lowered code without vectors.
"""
