"""Running commands where the only way out is the proxy."""
