"""Writing a token at a time: the decoder stage, the key-value cache, and the search."""
