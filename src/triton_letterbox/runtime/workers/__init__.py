"""Processes in which other people's decoders may crash or hang without harm."""
