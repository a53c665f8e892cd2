"""The one path out: identify, decide, approve, resolve, vet, record, dial, account. No other code decides or dials."""
