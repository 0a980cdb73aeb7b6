"""Worker processes, in which third-party decoders may crash or hang without harm to the caller."""
