"""Programs that run inside containers. Their source is passed to `python -c`, so each stands alone."""
