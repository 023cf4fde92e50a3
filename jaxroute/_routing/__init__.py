"""The one engine of `route` and `switch_rows`."""
