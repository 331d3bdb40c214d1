"""Speed and memory, measured. `python -m benchmarks --help` says how."""
