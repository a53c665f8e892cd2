"""HTTP/1 and HTTP/2 between one client and its origins, with no I/O.

A `Session` takes events and gives commands. Its sides turn bytes into the parts of messages and back, so that the
filters between them see the same parts whichever versions are spoken.
"""
