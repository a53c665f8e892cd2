"""Who may do what: the store of tokens, halts and taints, identity, approvals and secrets."""
