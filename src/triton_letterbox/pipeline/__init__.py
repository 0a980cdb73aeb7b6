"""The stages joined into `Letterbox` and detection. Nothing here knows of Triton."""
