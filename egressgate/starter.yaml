# What sandboxes may reach. Everything else is refused.
# Try a change with `egressgate check` and `egressgate explain HOST:PORT`. A running proxy reloads on save.
egress:
  default: deny

  allow:
    # - host: api.example.com          # this exact name, on port 443
    #   purpose: model provider
    # - "*.cdn.example.org:443"        # short form: every name below cdn.example.org
    # - host: mirror.corp.example
    #   ports: [80, 443]
    #   resolves_to: [10.20.0.0/16]    # a name may lead to a private address only if its rule says so

  # A deny wins over every allow, on every port.
  deny_explicit:
    - host: 169.254.169.254
      purpose: cloud metadata service
