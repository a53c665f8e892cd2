"""The query engine: an SQLite index that is derived from the log, and the searches and sums that it answers."""
