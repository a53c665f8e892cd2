"""Inspected and plain HTTP. `exchange.py` has the path of a request, and is the place to start."""
