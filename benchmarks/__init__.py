"""Times jaxroute beside its peers and its floor. Run `python -m benchmarks --help`."""
