"""The `cpu` decoder: other people's codecs, in worker processes."""
