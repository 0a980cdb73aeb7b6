"""What a network is, reading a user's ONNX file, and running that with ONNX Runtime."""
