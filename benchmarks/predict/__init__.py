"""Benchmarks of `facecli predict`. Each peer is a script that prints its rate in images/s."""
