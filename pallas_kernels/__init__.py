"""GPU kernels for jaxdecode's passes over the vocabulary. Not a public API."""
