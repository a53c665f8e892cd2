"""The checks that `up` makes before it builds anything, and that `doctor` prints. None of them changes anything."""
