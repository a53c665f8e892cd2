egress:
  default: deny
  allow:
    - {id: open, host: open.test, protocol: tcp, purpose: anyone's work, expires: 2200-01-01}
    - {id: agents, host: agents.test, protocol: tcp, agents: ["ci-*"]}
    - {id: deploy, host: deploy.test, protocol: tcp, approval: required}
    - {id: counted, host: counted.test, protocol: tcp, limits: {requests: 1/week}}
    - {id: metered, host: metered.test, protocol: tcp, limits: {upload: 1KiB/week}}
    - {host: env.test, requests: ["GET /**"], credential: {secret: from-env, placeholder: API_KEY}}
    - {host: file.test, credential: {secret: from-file, header: X-Api-Key}}
    - {host: command.test, credential: {secret: from-command, value: "Token {secret}"}}
    - {host: elsewhere.test, credential: {secret: from-env}}
  deny_explicit:
    - {id: denied, host: .denied.test}
