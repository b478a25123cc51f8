"""Speed and learning benchmarks. Run `python -m benchmarks [NAME] [--device cuda]`."""
