# The egressgate proxy and its firewall guard. `egressgate up` builds their image, makes the two networks and
# starts them. Compose never removes those networks or the rules, so what it leaves behind stays fenced.

x-egressgate:                          # how egressgate's commands find this stack
  network: "${EGRESSGATE_NETWORK:-egressgate}"
  bridge: "${EGRESSGATE_BRIDGE:-eg-egressgate}"
  subnet: "${EGRESSGATE_SUBNET:-10.213.0.0/22}"
  outside_subnet: "${EGRESSGATE_OUTSIDE_SUBNET:-10.213.4.0/22}"
  admin: "${EGRESSGATE_ADMIN:-127.0.0.1:9128}"

x-egressgate-service: &egressgate-service
  image: egressgate:local
  labels:
    egressgate.stack: "${EGRESSGATE_NETWORK:-egressgate}"
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  egressgate-proxy:
    <<: *egressgate-service
    user: "${EGRESSGATE_USER:-65532:65532}"   # the owner of the state folder
    command: [serve]
    env_file: "${EGRESSGATE_SETTINGS_FILE:-../.egressgate/proxy.env}"
    environment:
      EGRESSGATE_POLICY: "/policy/${EGRESSGATE_POLICY_FILE:-egress.yaml}"
      EGRESSGATE_STATE_DIR: /state
      EGRESSGATE_INSTANCE: "${EGRESSGATE_NETWORK:-egressgate}"   # address bindings hold for one instance
      EGRESSGATE_LISTEN: "${EGRESSGATE_PROXY_ADDRESS:-10.213.0.2}:3128"
      EGRESSGATE_DNS_LISTEN: "${EGRESSGATE_PROXY_ADDRESS:-10.213.0.2}:53"
      EGRESSGATE_ADMIN: 0.0.0.0:9128
      EGRESSGATE_SANDBOX_SUBNET: "${EGRESSGATE_SUBNET:-10.213.0.0/22}"
    volumes:
      # The policy's folder, not its file: an editor that saves by renaming would leave a mounted file behind.
      - {type: bind, source: "${EGRESSGATE_POLICY_DIR:-..}", target: /policy, read_only: true}
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}", target: /state}
    networks:
      egressgate: {ipv4_address: "${EGRESSGATE_PROXY_ADDRESS:-10.213.0.2}"}
      egressgate-outside: {ipv4_address: "${EGRESSGATE_OUTSIDE_ADDRESS:-10.213.4.2}"}
    ports: ["${EGRESSGATE_ADMIN:-127.0.0.1:9128}:9128"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    sysctls:
      net.ipv4.ip_forward: 0                   # it is on two networks, and must not join them
      net.ipv4.ip_unprivileged_port_start: 0
    stop_grace_period: 30s
    healthcheck:
      test:
        - CMD
        - python
        - -ISc
        - |
          import socket, sys
          admin = socket.create_connection(("127.0.0.1", 9128), 4)
          admin.sendall(b"GET /readyz HTTP/1.0\r\n\r\n")
          sys.exit(b" 200 " not in admin.recv(64))
      interval: 2s
      timeout: 30s
      start_period: 5m

  egressgate-guard:
    <<: *egressgate-service
    network_mode: host
    # Capabilities work only for root. NET_RAW is for the legacy iptables tables, and DAC_OVERRIDE for the token.
    user: "0:0"
    cap_add: [NET_ADMIN, NET_RAW, DAC_OVERRIDE]
    command:
      - net
      - guard
      - "--bridge=${EGRESSGATE_BRIDGE:-eg-egressgate}"
      - "--proxy=${EGRESSGATE_PROXY_ADDRESS:-10.213.0.2}:3128"
      - --dns
      - --port=80                      # for clients that know no proxy; it learns of `listen` ports from the proxy
      - --port=443
      - "--admin=${EGRESSGATE_OUTSIDE_ADDRESS:-10.213.4.2}:9128"
      - --state-dir=/state
      - --heartbeat=/run/sound-until
    volumes:
      # Only its own token, which can report and do nothing else.
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/guard", target: /state/guard, read_only: true}
    tmpfs: [/run]
    healthcheck:
      test: [CMD-SHELL, 'read until < /run/sound-until && [ "$$until" -gt "$$(date +%s)" ]']
      interval: 1s
      start_period: 2m

  # `egressgate up --monitoring` writes the configuration of these two to the state folder, and starts them.
  egressgate-prometheus:
    <<: *egressgate-service
    profiles: [monitoring]
    image: "${EGRESSGATE_PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}"
    user: "${EGRESSGATE_USER:-65532:65532}"
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.size=1GB      # it shares a disk with the audit log
      # It scrapes from the proxy's network but does not listen there, so no rule can lead a sandbox to it.
      - --web.listen-address=prometheus.monitoring.internal:9090
    volumes:
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/monitoring/config", target: /etc/prometheus, read_only: true}
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/monitoring/prometheus", target: /prometheus}
    networks:                          # Docker publishes a port on the network whose name sorts first
      egressgate-monitoring: {aliases: [prometheus.monitoring.internal]}
      egressgate-outside: {}
    ports: ["127.0.0.1:${EGRESSGATE_PROMETHEUS_PORT:-9090}:9090"]
    sysctls:
      net.ipv4.ip_forward: 0

  egressgate-grafana:
    <<: *egressgate-service
    profiles: [monitoring]
    image: "${EGRESSGATE_GRAFANA_IMAGE:-grafana/grafana:12.1.1}"
    user: "${EGRESSGATE_USER:-65532:65532}"
    volumes:
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/monitoring/config/grafana", target: /etc/grafana, read_only: true}
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/monitoring/grafana", target: /var/lib/grafana}
      - {type: bind, source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/grafana-password", target: /run/secrets/grafana-password, read_only: true}
    tmpfs: [/tmp]
    networks: [egressgate-monitoring]
    ports: ["127.0.0.1:${EGRESSGATE_GRAFANA_PORT:-3000}:3000"]

  # A sandbox, to copy. Try it with: docker compose --file THIS_FILE run --rm egressgate-example
  egressgate-example:
    extends: {file: "${EGRESSGATE_SANDBOX_FILE:-sandbox.yaml}", service: sandbox}
    depends_on:
      egressgate-proxy: {condition: service_healthy}
      egressgate-guard: {condition: service_healthy}
    profiles: [example]
    image: egressgate:local
    entrypoint: [python, -c]
    command: ["import urllib.request; urllib.request.urlopen('https://unlisted.example/')"]

networks:
  egressgate:                          # sandboxes: internal, and fenced by the guard
    external: true
    name: "${EGRESSGATE_NETWORK:-egressgate}"
  egressgate-outside:                  # the proxy's way out, and the place for services that sandboxes reach through it
    external: true
    name: "${EGRESSGATE_NETWORK:-egressgate}-outside"
  egressgate-monitoring:               # Prometheus and Grafana, where the proxy cannot reach
    name: "${EGRESSGATE_NETWORK:-egressgate}-monitoring"
    labels:
      egressgate.stack: "${EGRESSGATE_NETWORK:-egressgate}"
