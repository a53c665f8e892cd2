"""The presets for model providers."""

from egressgate.proxy.review.editing import Addition


def _model_preset(api: str, header: str, route: str, hosted_tool: str) -> Addition:
    host, variable = f"api.{api}.com", f"{api.upper()}_API_KEY"
    rule = f"""\
# Inference alone: no files, batches or hosted tools, and no URL that the agent may not reach itself.
# List fewer `models` if you like, and add a budget with: limits: {{tokens: 2000000/day}}
- id: {api}
  host: {host}
  purpose: model provider
  model: {{api: {api}, models: ["*"], hosted_tools: []}}
  credential: {{secret: {api}, header: {header}, placeholder: {variable}}}
  scan: secrets
"""
    tests = [
        f'{{deny: "https://{host}/v1/files", method: POST}}',
        f'{{deny: {host}, operation: "hosted_tool:{hosted_tool}"}}',
        f'{{allow: "https://{host}/v1/{route}", method: POST}}',
    ]
    return Addition([rule], tests, ((api, variable),))


PRESETS = {
    "openai": _model_preset("openai", "Authorization", "responses", "web_search"),
    "anthropic": _model_preset("anthropic", "X-Api-Key", "messages", "web_fetch"),
}
