# An agent that needs its own database and a service on the Docker host. In a copy of this folder:
#
#   egressgate init --compose && egressgate up
#   docker compose -f compose.yaml -f egressgate.compose.yaml run --rm agent

services:
  agent:
    extends: {file: egressgate.sandbox.yaml, service: sandbox}
    depends_on:
      egressgate-proxy: {condition: service_healthy}
      egressgate-guard: {condition: service_healthy}
      database: {condition: service_started}
    image: "${AGENT_IMAGE:-python:3.13-slim}"
    volumes: ["./agent.py:/agent.py:ro"]
    command: [python, /agent.py]

  # Not beside the agent but behind the proxy, so the policy decides who reaches it and the log shows who did.
  database:
    image: "${DATABASE_IMAGE:-redis:7}"
    command: [redis-server, --protected-mode, "no", --save, ""]
    networks: [egressgate-outside]
