"""Owning a GPU: its context, streams, kernels, workspaces and uploads."""
