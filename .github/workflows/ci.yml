name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make lint PYTHON=python

  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make test-all PYTHON=python ARGS=tests/system/package

  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    # The tests need root and Debian's packages. They make network namespaces and start a Docker engine of their own,
    # which takes a privileged container, and a /tmp that is not on an overlay.
    container:
      image: python:3.13-bookworm
      options: --privileged --init --cgroupns=host --volume /tmp --volume /lib/modules:/lib/modules:ro
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      # Docker no longer loads it, and the job's container has no modules of its own, so this uses the runner's.
      - name: Load br_netfilter
        run: |
          apt-get update -qq && apt-get install -y -qq --no-install-recommends kmod
          modprobe br_netfilter
      - name: Trust the checkout, which belongs to the runner's user
        run: git config --system --add safe.directory "$GITHUB_WORKSPACE"
      - name: Install what the tests need, then make setup, make lint and make test
        run: .ci/run
