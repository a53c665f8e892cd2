"""Programs that run inside sandboxes. Their source is passed to `python -c`, so each stands alone."""
