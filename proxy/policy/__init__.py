"""What is allowed. Nothing here opens a socket or reads a clock: callers bring the time and the addresses."""
