"""What a device is, as plain data: its facts, kind and identity. No OpenCL."""
