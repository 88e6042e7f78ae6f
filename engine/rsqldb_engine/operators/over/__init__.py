"""Window functions: `OVER`."""
