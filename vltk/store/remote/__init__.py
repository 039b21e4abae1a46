"""S3 and fsspec's other stores. The rest of vltk meets them as paths, through `vltk.store.paths`."""
