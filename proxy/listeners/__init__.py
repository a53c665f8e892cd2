"""Where clients arrive. A listener reads what they ask for and carries their bytes; the gate decides."""
