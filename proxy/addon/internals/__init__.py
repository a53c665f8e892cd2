"""The only code that uses mitmproxy's internal classes. It is why mitmproxy is pinned to one version.

Stock mitmproxy forwards traffic when a hook raises, guesses protocols, buffers without limit and dials by
name. Here it gets a fixed stack of layers and no way out but the gate. `tests/unit/addon/test_contract.py` holds
the facts about it that this code relies on.
"""
