allow:
  - {id: code, host: git.example, credential: {secret: code}}
  - {host: db.example, port: 5432, resolves_to: [10.20.0.0/24]}
  - a.b.cdn.example
deny_explicit: [old.example]
