"""The one path out: decide, resolve, vet, record, dial, account. No other code decides or dials."""
