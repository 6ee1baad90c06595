"""Generates the variants of a plain kernel. Each rewrite is a function from a tree to a tree."""
