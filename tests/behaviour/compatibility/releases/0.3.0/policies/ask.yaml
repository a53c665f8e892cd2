egress:
  default: ask
  identity: required
  allow: [api.example]
  deny_explicit: [.docs.example]
