"""Generates the variants of a plain kernel. Each rewrite is a function from a tree to a tree.

A rewrite raises `ObstacleError` where its condition does not hold. `normal_form` prepares the
kernel, `rewriter` tries each rewrite once to find the space's parameters, and `variant` applies one
config's rewrites in their order. `strides` tells them which values neighbouring work-items share.
"""
