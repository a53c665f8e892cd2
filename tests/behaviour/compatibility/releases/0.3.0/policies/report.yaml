egress:
  default: deny
  mode: report
  allow: [api.example]
  deny_explicit: [.docs.example]
