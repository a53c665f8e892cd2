# What `egressgate run` gives a container, for a compose service to extend. It is never started itself.
# `extends` does not carry `depends_on`, so each sandbox also says that it waits for the proxy and the guard.

services:
  sandbox:
    networks: [egressgate]             # and no other: a second network undoes everything
    dns: ["${EGRESSGATE_PROXY_ADDRESS:-10.213.0.2}"]
    dns_search: ["."]
    # What `egressgate env` prints and writes. `egressgate up` keeps it current.
    env_file: "${EGRESSGATE_STATE_DIR:-../.egressgate}/client/sandbox.env"
    volumes:
      - type: bind
        source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/client"
        target: /etc/egressgate
        read_only: true
      - type: bind
        source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/client/apt.conf"
        target: /etc/apt/apt.conf.d/90egressgate
        read_only: true
      - type: bind                     # some engines pass no query on to the stub, so this names the stub too
        source: "${EGRESSGATE_STATE_DIR:-../.egressgate}/client/resolv.conf"
        target: /etc/resolv.conf
        read_only: true
    environment:
      HOME: /home/sandbox
      USER: sandbox
      TMPDIR: /var/tmp
      LSAN_OPTIONS: detect_leaks=0     # the search for leaks needs ptrace
    user: "65532:65532"
    read_only: true
    cap_drop: [ALL]
    security_opt:
      - no-new-privileges:true
      - "seccomp=${EGRESSGATE_SECCOMP_FILE:-seccomp.json}"
    tmpfs:                             # with /dev/shm, less than mem_limit, so that `rm` can run when all are full
      - /tmp:rw,noexec,nosuid,nodev,size=448m,mode=1777
      - /var/tmp:rw,exec,nosuid,nodev,size=560m,mode=1777
      - /home/sandbox:rw,exec,nosuid,nodev,size=672m,mode=1777
    cpus: 1
    mem_limit: 2g
    memswap_limit: 2g
    pids_limit: 512
    init: true
