program: aider
install: Install it with `uv tool install --python 3.12 aider-chat`.
note: Its analytics and its check for updates are off.
presets: [anthropic, openai, aider]
variables:
  AIDER_ANALYTICS: "false"
  AIDER_CHECK_UPDATE: "false"
  # The home is new in each project, so it would offer them in each, in a browser that the sandbox lacks.
  AIDER_SHOW_RELEASE_NOTES: "false"
  # Its library would download the list of prices a second time, at every start.
  LITELLM_LOCAL_MODEL_COST_MAP: "True"
