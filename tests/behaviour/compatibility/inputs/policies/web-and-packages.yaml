egress:
  when_tainted: ask
  allow:
    - {id: web, host: "*", public: true, ports: [80, 443], requests: ["GET,HEAD /**"], scan: secrets}
    - {id: wiki, host: wiki.example, taint: private}
    - id: model
      host: model.example
      model: {api: anthropic, models: ["small-*"], shared_ids: true}
      scan: redact
      tolerates: [private]
    - host: git.example
      git: {repos: [Acme/App], push: ["refs/heads/agent/**"]}
      ignore_case: true
    - host: api.example
      graphql: {query: ["*"], mutation: [createPullRequest], own: [addComment.subjectId], deny: [tempCloneToken]}
    - hosts: [index.example, files.example]
      packages:
        ecosystem: pypi
        index: https://index.example/simple/
        deny: ["left-*", requests@2.0.0]
        min_age: 3d
        min_age_except: [acme-tools]
  deny_explicit:
    - {host: bad.cdn.example, quiet: true}
