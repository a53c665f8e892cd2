"""Fuzzing the parsers that we wrote. docs/threat-model.md says how to run it."""
