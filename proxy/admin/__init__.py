"""The admin listener: metrics and health for anyone who can reach it, the API for those with the token."""
