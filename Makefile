BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup run up down test test-slow test-all test-oldest-mitmproxy test-current-engine test-old-iptables
.PHONY: test-agents test-latest-agents test-vm docs lint format lock bench soak fuzz

setup: $(READY)

$(READY): pyproject.toml requirements/dev.lock
	@scripts/setup
	@touch $@

# make run ARGS="--listen 127.0.0.1:8080"
run: $(READY)
	@exec $(BIN)/egressgate serve $(ARGS)

up down: $(READY)
	@$(BIN)/egressgate $@ $(ARGS)

# The quick tests, which need neither root nor Docker. To narrow them: make test ARGS="-k relay"
test: $(READY)
	$(BIN)/pytest -n 4 tests/unit tests/behaviour -m "not slow and not long" $(ARGS)

# The others that CI has time for. Those that this machine cannot run are skipped.
test-slow: $(READY)
	$(BIN)/pytest -n 3 --dist loadgroup -m "slow and not long" $(ARGS)

# Every test but those on whole machines. Run it before a release.
test-all: $(READY)
	$(BIN)/pytest -n 3 --dist loadgroup $(ARGS)

# The addon on the oldest mitmproxy that pyproject.toml allows. `make test` has the newest.
OLDEST := .venv/oldest-mitmproxy
test-oldest-mitmproxy: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST) --require-hashes --requirement requirements/oldest.lock
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/pytest -n 3 tests/unit/addon tests/behaviour/addon tests/behaviour/test_one_name.py \
		tests/behaviour/test_streaming.py -k "addon or inspected"

# Claude Code, Codex and Aider against mocks. Once they are installed, `make test-all` runs these tests too.
# Both targets need root and micromamba.
test-agents: $(READY)
	scripts/install-agents .venv/agents
	$(BIN)/pytest -n 3 tests/system/agents $(ARGS)

test-latest-agents: $(READY)
	scripts/install-agents .venv/latest-agents --latest
	AGENT_PROGRAMS=$(CURDIR)/.venv/latest-agents $(BIN)/pytest -n 3 tests/system/agents $(ARGS)

# Whole machines: a Debian 13 guest, a microVM and a Kubernetes node. docs/development.md says what it needs.
test-vm: $(READY)
	$(BIN)/pytest -n 2 --dist loadgroup tests/machines $(ARGS)

# The Docker tests again, on a current engine. It needs root, apt and micromamba.
test-current-engine: $(READY)
	scripts/current-engine $(BIN)/pytest tests/system/docker $(ARGS)

# Ubuntu 22.04's iptables, 1.8.7, in place of its stand-in. It needs root and apt.
test-old-iptables: $(READY)
	scripts/unpack-debian bullseye .venv/old-iptables iptables libxtables12
	OLD_ROOT=$(CURDIR)/.venv/old-iptables $(BIN)/pytest tests/system/firewall/test_firewall.py -k cannot_show_ports

# make bench ARGS="--only tunnels bulk"; docs/performance.md says what these three need.
bench: $(READY)
	@$(BIN)/python -m bench $(ARGS)

soak: $(READY)
	SOAK=long $(BIN)/pytest tests/system/soak $(ARGS)

fuzz: $(READY)
	$(BIN)/pip install --quiet --require-hashes --requirement requirements/fuzz.lock
	$(BIN)/python -m tests.fuzz $(ARGS)

docs: $(READY)
	$(BIN)/python scripts/generate_docs.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

# Needs uv. The lock files hold versions and hashes, and no addresses.
COMPILE := uv pip compile --quiet --universal --python-version 3.12 --generate-hashes --no-header --no-annotate
lock:
	$(COMPILE) pyproject.toml --extra aws --extra deepagents --extra inspect --group dev -o requirements/dev.lock
	$(COMPILE) pyproject.toml --extra aws -c requirements/dev.lock -o requirements/runtime.lock
	echo python-iptables | $(COMPILE) - -o requirements/legacy.lock
	echo mitmproxy==12.2.1 | $(COMPILE) - -o requirements/oldest.lock
	echo poetry | $(COMPILE) - -o requirements/poetry.lock
	echo atheris | $(COMPILE) - -o requirements/fuzz.lock
	printf '%s\n' claude-agent-sdk openai-codex-cli-bin | $(COMPILE) - --no-deps -o requirements/agents.lock
	echo aider-chat | $(COMPILE) - --no-universal --python-platform linux --only-binary :all: -o requirements/aider.lock
