"""Manifests, shards and indexes: the only code that knows the file layout."""
