"""The audit log: hash-chained JSON Lines, written before traffic flows, and the tools that read it back."""
