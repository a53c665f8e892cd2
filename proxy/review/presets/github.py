"""The presets for one repository on GitHub, which `$repo` stands for."""

from egressgate.proxy.review.editing import Addition

_GITHUB = (("github", "GH_TOKEN"),)

_GITHUB_READ = Addition(
    [
        """\
# Clone and fetch. For a private repository, add: credential: {secret: github, basic: x-access-token}
- id: github-read-git/$repo
  host: github.com
  purpose: clone $repo
  git: {repos: ["$repo"]}
""",
        """\
- id: github-read-api/$repo
  host: api.github.com
  purpose: read the issues, pull requests and files of $repo
  requests: ["GET /repos/$repo", "GET /repos/$repo/**"]
""",
    ],
    [
        '{allow: github.com, operation: "fetch:$repo"}',
        '{deny: "https://github.com/$repo.git", operation: "push:refs/heads/main"}',
        '{allow: "https://api.github.com/repos/$repo/issues"}',
        '{deny: "https://api.github.com/repos/$repo/issues", method: POST}',
    ],
)
_GITHUB_PR = Addition(
    [
        """\
# Clone, and push to branches below agent/. No other branch or tag can be changed, and none deleted.
- id: github-pr-git/$repo
  host: github.com
  purpose: push the agent's branches of $repo
  git: {repos: ["$repo"], push: ["refs/heads/agent/**"]}
  credential: {secret: github, basic: x-access-token}
  scan: secrets
""",
        """\
# REST can merge and move branches too, so the only write that is allowed is to open a pull request.
- id: github-pr-api/$repo
  host: api.github.com
  purpose: read $repo and open pull requests in it
  requests: ["GET /repos/$repo", "GET /repos/$repo/**", "POST /repos/$repo/pulls"]
  credential: {secret: github, placeholder: GH_TOKEN, keep: [key]}  # `key` names a cache of GitHub Actions.
  scan: secrets
""",
        """\
# `gh` speaks GraphQL, which names a repository by an opaque id. So give the token access to no other repository.
- id: github-pr-graphql
  host: api.github.com
  purpose: gh pr create
  graphql: {query: ["*"], mutation: [createPullRequest]}
  credential: {secret: github, placeholder: GH_TOKEN}
  scan: secrets
""",
    ],
    [
        '{allow: "https://github.com/$repo.git", operation: "push:refs/heads/agent/fix"}',
        '{deny: "https://github.com/$repo.git", operation: "push:refs/heads/main"}',
        '{allow: "https://api.github.com/repos/$repo/pulls", method: POST}',
        '{deny: "https://api.github.com/repos/$repo/pulls/1/merge", method: PUT}',
        '{deny: "https://api.github.com/repos/$repo/git/refs/heads/main", method: PATCH}',
        '{deny: "https://api.github.com/repos/$repo/contents/README.md", method: PUT}',
        '{allow: api.github.com, operation: "mutation:createPullRequest"}',
        '{deny: api.github.com, operation: "mutation:mergePullRequest"}',
        '{deny: api.github.com, operation: "mutation:createCommitOnBranch"}',
        '{deny: api.github.com, operation: "mutation:updateRef"}',
    ],
    _GITHUB,
)


PRESETS = {"github-read": _GITHUB_READ, "github-pr": _GITHUB_PR}
