"""Encoded images in, leases on decoded pictures out."""
