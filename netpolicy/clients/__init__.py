"""The settings that make programs use the proxy. A "kit" is one client's variables and files."""
