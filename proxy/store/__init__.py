"""What must survive a restart: tokens, halts, grants and spent budgets.

Each lives in memory, where the gate reads it, and is written through to the database in the background.
"""
