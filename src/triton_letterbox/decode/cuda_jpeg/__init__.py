"""The `cuda_jpeg` decoder: sequential Huffman JPEG in our own kernels, to libjpeg's samples."""
