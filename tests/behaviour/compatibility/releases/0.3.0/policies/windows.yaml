# As an editor on Windows saves it.
egress:
  default: deny
  allow:
    - API.Example.:443
