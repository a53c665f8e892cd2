egress:
  allow: [mirror.example]
