program: codex
install: Install it with `npm install --global @openai/codex`.
note: Its own sandbox is off, since it cannot start inside this one. So are its telemetry, updates, plugins and apps.
presets: [codex]
instructions: .codex/AGENTS.md
arguments:
  # Permissions that restrict nothing need no sandbox. Its own mode for that, danger-full-access, would also turn its
  # searches to the live web, where the provider opens any address.
  - --config=default_permissions="egressgate"
  - --config=permissions.egressgate={filesystem={":root"="write"},network={enabled=true}}
  - --config=analytics.enabled=false
  - --config=feedback.enabled=false
  - --config=check_for_update_on_startup=false
  - --config=features.plugins=false
  - --config=features.apps=false
  # Its background server cannot take these settings, and it would warn of that at every start.
  - --config=features.daemon_auto_start=false
with_key:
  # It would ask chatgpt.com for its models, with the key. It has a list of its own.
  arguments: [--config=features.api_key_model_discovery=false]
  files:
    # It does not sign in with OPENAI_API_KEY.
    .codex/auth.json: '{"auth_mode": "apikey", "OPENAI_API_KEY": "${placeholder}"}'
with_subscription: {}
