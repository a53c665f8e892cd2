program: claude
install: Install Claude Code as its own documentation says.
note: Its own sandbox is off, since it cannot start inside this one. So are its telemetry, updates and connectors.
presets: [claude-code]
instructions: .claude/CLAUDE.md
# A flag wins over the project's own settings, which may turn its sandbox on.
arguments: [--settings, '{"sandbox": {"enabled": false}}']
variables:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1"
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
  ENABLE_CLAUDEAI_MCP_SERVERS: "false"
  # It would look for itself in the sandbox's home, and advise installing it there.
  DISABLE_INSTALLATION_CHECKS: "1"
with_key:
  files:
    # It would otherwise ask whether to use the placeholder, and recommend not to.
    .claude.json: '{"hasCompletedOnboarding": true, "customApiKeyResponses": {"approved": ["${placeholder}"]}}'
with_subscription: {}
