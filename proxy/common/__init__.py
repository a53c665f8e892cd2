"""What every part may use: errors, text, units, threads and the state folder."""
