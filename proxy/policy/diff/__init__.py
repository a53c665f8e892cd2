"""Comparing two policies. `egressgate diff` prints the result, and a proxy uses it to tell what needs acceptance."""
