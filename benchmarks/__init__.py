"""Speed and accuracy benchmarks. `python -m benchmarks --help` lists the speed benchmarks."""
