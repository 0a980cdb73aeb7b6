"""The parts of `run`. A model gives outcomes, which a layout turns into files and lines."""
