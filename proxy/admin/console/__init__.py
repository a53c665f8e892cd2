"""The console: a static page, and the API routes that summarise traffic and rules for it."""
