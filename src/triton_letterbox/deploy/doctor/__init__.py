"""The checks that `triton-letterbox doctor` runs."""
