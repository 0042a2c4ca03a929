"""The execution environment: device backend, processes, threads and memory allocator."""
