"""Progressive JPEG for `cuda_jpeg`: host threads index the scans, and the GPU decodes them.

The modules `bits`, `huffman`, `segments` and `walk` need Numba, and only a decoder that is starting
imports them.
"""
