"""What must survive a restart: tokens, halts, grants and spent budgets.

Each lives in memory, where the gate reads it, and is saved to SQLite, or to the Redis that replicas share.
"""
