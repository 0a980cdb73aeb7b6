"""The `nvimgcodec` decoder: NVIDIA's library, in worker processes."""
