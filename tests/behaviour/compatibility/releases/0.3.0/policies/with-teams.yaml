egress:
  allow:
    - {id: shared, hosts: [api.example, "*.cdn.example"], requests: ["GET /**"], owner: "#security"}
  deny_explicit:
    - {hosts: [.docs.example, bad.cdn.example], owner: "#security", message: Use the wiki.}
  teams:
    - {name: ci, agents: ["ci-*"], file: teams/ci.yaml, owner: "#ci", secrets: [code], resolves_to: [10.20.0.0/16]}
    - {name: ml, agents: ["ml-*"], file: teams/none.yaml, mode: report}
