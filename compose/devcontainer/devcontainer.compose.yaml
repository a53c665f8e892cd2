# A development container that reaches only the proxy. In a copy of this folder, named .devcontainer:
#
#   egressgate init --compose
#
# The repository is mounted as it is, with no filter and no undo. egressgate's docs/integrations.md says what that risks.

services:
  dev:
    extends: {file: egressgate.sandbox.yaml, service: sandbox}
    image: "${DEV_IMAGE:-python:3.13}"
    user: "${EGRESSGATE_USER:?start-proxy.sh sets it}"
    volumes:
      - {type: bind, source: .., target: /workspace}
      # The policy, these files and git's hooks and settings all act on the host. The container cannot move a mount.
      - {type: bind, source: ., target: /workspace/.devcontainer, read_only: true}
      - {type: bind, source: ../.git, target: /workspace/.git, read_only: true}
      # The state folder holds the admin token and the CA's key.
      - {type: tmpfs, target: /workspace/.devcontainer/.egressgate, read_only: true}

networks:
  egressgate:
    external: true
    name: "${EGRESSGATE_NETWORK:-egressgate}"
