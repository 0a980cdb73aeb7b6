"""The Triton model, its configuration, and the launcher of the server."""
