"""The named datasets: a small reader for each, over `named`, `holdings` and `photos`."""
