"""Facts about devices, memory allocation, output files, and the cache of compiled code."""
