"""OpenCL C as a syntax tree.

`preprocessing` expands the macros, `reading` parses, `inference` finds each node's type, and
`printing` gives text again. `tree` asks about a tree. `editing` makes new nodes, and changes none.
"""
