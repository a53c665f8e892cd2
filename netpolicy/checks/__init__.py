"""`doctor`, which says whether sandboxes can run here, and `verify`, which proves that they are contained."""
