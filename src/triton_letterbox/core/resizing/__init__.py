"""Resizing on the CPU, to the same bytes as the kernels in render/."""
