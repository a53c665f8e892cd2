"""The back end that runs a sandbox under bubblewrap, with no root and no daemon."""
