"""The ways to declare a space: by name, from a kernel, from a file or from one line."""
