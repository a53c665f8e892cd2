"""Readers of what a request asks for: bytes in, operations out. Nothing here does I/O or knows a rule's lists."""
