# Tuned kernels for ${program}

cltune wrote this folder. It needs no Python, and can be moved. To run the program with it:

    OPENCL_LAYERS=/path/to/${layer.LIBRARY} ${program}

Under the OpenCL loader of NVIDIA's CUDA toolkit, add that path to the end of `OCL_ICD_FILENAMES`
instead. It does no harm to set both. For a pyopencl script, also set `PYOPENCL_NO_CACHE=1`.

A kernel in `winners/` runs only for the source, options, device and driver that it was tuned for.
Otherwise the program's own kernel runs. `CLTUNE_VERBOSE=1` shows which one ran, and why.

To build the library for another Linux system:

    cc ${" ".join(layer.FLAGS)} source/*.c -o ${layer.LIBRARY} ${" ".join(layer.LINK_FLAGS)}
