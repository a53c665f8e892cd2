"""Importing other tools' allowlists as draft policies. An allow may be narrowed or dropped, but is never widened."""
