"""Resize, orient, pad, normalise and transpose, to the same bytes on the GPU and the CPU."""
