"""Each module here is a suite: its `contests()` yields the work to time."""
