"""The record: a chained JSON Lines log, written before traffic flows, and the tools that read it back."""
