"""Times cupyconv beside its fastest peer. Run `python -m benchmarks --help`."""
