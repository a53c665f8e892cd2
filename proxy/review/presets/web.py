"""The preset for reading the public web."""

from egressgate.proxy.review.editing import Addition

PRESETS = {
    "web": Addition(
        [
            """\
# Reads of every public name that no other rule names. Even a read can carry data out in its URL, so give each rule
# that leads to private data a `taint`. An agent that has used such a rule then loses this one.
- id: web
  host: "*"
  public: true
  ports: [80, 443]
  purpose: read documentation and search results
  requests: ["GET,HEAD /**"]
  scan: secrets
"""
        ],
        ['{deny: "https://unlisted.example/", method: POST}'],
    )
}
