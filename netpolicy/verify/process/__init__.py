"""Proving the process back end. Each probe also runs outside the sandbox, to show that it can succeed."""
