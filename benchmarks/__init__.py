"""Times `Letterbox` beside NVIDIA DALI. Run `python -m benchmarks --help`."""
