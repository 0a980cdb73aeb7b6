"""Launching, probing, diagnosing and load-testing a Triton server, from outside it."""
