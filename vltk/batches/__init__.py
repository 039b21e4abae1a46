"""From artifacts to batches: sample order, tokenising, packing and loading."""
