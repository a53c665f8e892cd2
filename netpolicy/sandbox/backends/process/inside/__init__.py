"""What runs inside the sandbox, beside its commands. It uses only the standard library, and imports relatively."""
