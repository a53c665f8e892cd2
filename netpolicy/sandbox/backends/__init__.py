"""The ways to confine a sandbox. `base.py` has the interface that they share."""
