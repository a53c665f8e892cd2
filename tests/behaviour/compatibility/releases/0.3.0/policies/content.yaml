egress:
  allow:
    - host: git.example
      git: {repos: [acme/app], push: ["refs/heads/agent/**"]}
      credential: {secret: code, basic: agent}
    - host: api.example
      graphql: {query: ["*"], mutation: [createPullRequest]}
      credential: [{secret: code, keep: [X-Api-Key]}, {secret: other, query: key}]
    - host: hub.example
      mcp: {tools: ["read_*"], ask: [deploy], resources: ["docs://*"], prompts: []}
    - host: model.example
      model: {api: anthropic, models: ["small-*"], hosted_tools: []}
      limits: {tokens: 2000000/day}
      scan: secrets
    - {host: mirror.example, credential: {secret: cloud, sigv4: {services: [s3]}}}
