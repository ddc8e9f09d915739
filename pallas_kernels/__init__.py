"""GPU kernels for jaxdecode's reductions over the vocabulary. Not a public API."""
