"""The bundled networks, one to a file."""
