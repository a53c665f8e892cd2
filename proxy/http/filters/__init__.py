"""What happens to an admitted request and its response on their way. `base.py` says how to write a filter."""
