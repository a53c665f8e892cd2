"""The settings, the wiring of the parts, and reloading."""
