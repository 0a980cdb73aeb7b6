"""Settings, errors, geometry, colours, views and results: plain data and pure functions."""
