"""Throughput benchmarks and a soak test of `facecli serve`."""
