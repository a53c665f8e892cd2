egress:
  default: deny
  mode: enforce
  identity: optional
  include:
    - teams/shared.yaml
    - {file: teams/ml.yaml, agents: ["ml-*"]}
  allow:
    - api.example
    - "*.cdn.example"
    - bücher.example
    - {host: .docs.example, ports: [80, 443], purpose: "Documentation, für alle", accept: [rentable_wildcard]}
    - {host: old.example, expires: 2029-12-31}
    - {host: new.example, expires: "2030-06-01T12:00:00+02:00"}
    - {host: db.example, port: 5432, protocol: tcp, resolves_to: [10.20.0.0/16, host-gateway], listen: 15432}
    - {host: 10.30.0.0/24, port: 443}
    - "[2001:db8::1]:443"
    - id: git-read
      host: git.example
      agents: ["ci-*"]
      requests: ["GET,HEAD /repos/acme/**"]
      credential: {secret: git, header: Authorization, value: "token {secret}", placeholder: GIT_TOKEN}
      limits: {requests: 60/minute, upload: 10MiB/hour}
    - {id: git-write, host: git.example, approval: required, credential: {secret: git, basic: robot}}
    - {host: model.example, inspect: true, credential: {secret: model, header: X-Api-Key}}
  deny_explicit:
    - {id: no-pastes, host: paste.docs.example, purpose: takes uploads}
    - {host: api.example, agents: ["ml-*"]}
    - 10.30.0.128/25
    - "*:25"
  tests:
    - allow: api.example:443
    - {ask: "https://git.example/repos/acme/app", agent: ci-1, method: POST}
    - {deny: api.example, address: [10.0.0.1]}
