"""Decoding PNG in CUDA kernels: checksums, inflating, unfiltering and colour."""
