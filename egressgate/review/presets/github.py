"""The presets for one repository on GitHub, which `$repo` stands for.

REST's routes are listed one by one, because others below a repository hold secrets: its hooks, its keys, its variables
and what secret scanning has found. A rule with no `$repo` in it is shared by all the repositories of a policy.
"""

import textwrap
from collections.abc import Iterable

from egressgate.review.editing import Addition

_GITHUB = (("github", "GH_TOKEN"),)
_LISTS = (
    *("pulls/**", "issues/**", "commits/**", "branches", "tags", "releases", "labels", "milestones"),
    *("actions/runs", "actions/runs/*/jobs", "actions/workflows/**"),
)
"""What clients page through."""
_READS = (
    *("pulls", "issues", "commits", "compare", "branches", "tags", "releases", "labels", "milestones", "assignees"),
    *("contents", "git", "readme", "license", "languages", "contributors", "tarball", "zipball"),
    *("check-runs", "check-suites", "statuses"),
    *("actions/runs", "actions/jobs", "actions/workflows", "actions/artifacts", "actions/caches"),
)


def _flow(requests: Iterable[str]) -> str:
    """Return the text of a long list, for a key that is indented by two spaces."""
    words = " ".join(f'"{each}",'.replace(" ", "\0") for each in requests)
    lines = textwrap.wrap(words, 100, break_on_hyphens=False, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(["[", *lines, "  ]"]).replace("\0", " ")


_REST = tuple(f"GET /repos/$repo/{route}/**" for route in _READS)
_DOWNLOADS = '["GET,HEAD /$repo/archive/**", "GET,HEAD /$repo/raw/**", "GET,HEAD /$repo/releases/**"]'
_REDIRECTS = [
    """\
# GitHub redirects downloads to these hosts, with a signed URL if the repository is private.
- id: github-archives/$repo
  host: codeload.github.com
  purpose: download archives of $repo
  requests: ["GET,HEAD /$repo/**"]
  ignore_case: true
""",
    """\
- id: github-media/$repo
  host: media.githubusercontent.com
  purpose: download raw LFS files of $repo
  requests: ["GET,HEAD /media/$repo/**"]
  ignore_case: true
""",
    """\
- id: github-lfs-objects
  host: github-cloud.githubusercontent.com
  purpose: download LFS objects
  requests: ["GET /alambic/media/**"]
""",
    """\
- id: github-release-assets
  host: release-assets.githubusercontent.com
  purpose: download the files of releases
  requests: ["GET,HEAD /github-production-release-asset/**"]
""",
]

_GITHUB_READ = Addition(
    [
        """\
# Clone and fetch. For a private repository, add: credential: {secret: github, basic: x-access-token}
- id: github-read-git/$repo
  host: github.com
  purpose: clone $repo
  git: {repos: ["$repo"]}
  ignore_case: true
""",
        f"""\
- id: github-read-api/$repo
  host: api.github.com
  purpose: read the issues, pull requests and files of $repo
  requests: {_flow(["GET /repos/$repo", *_REST])}
  ignore_case: true
""",
        f"""\
- id: github-read-downloads/$repo
  host: github.com
  purpose: download archives, files and releases of $repo
  requests: {_DOWNLOADS}
  ignore_case: true
""",
        """\
- id: github-read-raw/$repo
  host: raw.githubusercontent.com
  purpose: read single files of $repo
  requests: ["GET,HEAD /$repo/**"]
  ignore_case: true
""",
        *_REDIRECTS,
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
# Clone, and push to branches below agent/. No other branch or tag can be pushed, and none deleted.
# A pushed workflow runs with rights of its own, and can change any branch. So give the token no right to workflows.
- id: github-pr-git/$repo
  host: github.com
  purpose: push the agent's branches of $repo
  git: {repos: ["$repo"], push: ["refs/heads/agent/**"]}
  ignore_case: true
  credential: {secret: github, basic: x-access-token}
  scan: secrets
""",
        f"""\
# REST can merge and move branches too, so the only write that is allowed is to open a pull request.
# The reads leave out the routes that hold secrets, such as hooks, keys and secret-scanning. They also leave out
# /repos/$repo itself, whose answer has a token that clones it. `gh repo view --json` gives the rest of that answer.
- id: github-pr-api/$repo
  host: api.github.com
  purpose: read $repo and open pull requests in it
  requests: {_flow([*_REST, "POST /repos/$repo/pulls"])}
  ignore_case: true
  credential: {{secret: github, placeholder: GH_TOKEN, keep: [key]}}  # `key` names a cache of GitHub Actions.
  scan: secrets
""",
        """\
# `gh` speaks GraphQL, which names a repository by an opaque id. So give the token access to no other repository.
- id: github-pr-graphql
  host: api.github.com
  purpose: let gh read, open pull requests, and change those that this agent opened
  graphql:
    query: ["*"]
    mutation: [createPullRequest]
    own: [
      updatePullRequest.pullRequestId, closePullRequest.pullRequestId, reopenPullRequest.pullRequestId,
      markPullRequestReadyForReview.pullRequestId, convertPullRequestToDraft.pullRequestId,
      requestReviews.pullRequestId, requestReviewsByLogin.pullRequestId, replaceActorsForAssignable.assignableId,
      addLabelsToLabelable.labelableId, removeLabelsFromLabelable.labelableId, addComment.subjectId,
    ]
    # These hold tokens, or tell how to attack the repository.
    deny: [
      tempCloneToken, tarballUrl, zipballUrl, verificationToken, migrationLogUrl, deployKeys, auditLog,
      vulnerabilityAlert, vulnerabilityAlerts,
    ]
  credential: {secret: github, placeholder: GH_TOKEN}
  scan: secrets
""",
        f"""\
# The link to a list's next page names the repository by its number, so here too only the token confines it.
- id: github-pr-pages
  host: api.github.com
  purpose: gh auth status, and gh api --paginate
  requests: {_flow(["GET /", "GET /user", "GET /rate_limit", *(f"GET /repositories/*/{each}" for each in _LISTS)])}
  credential: {{secret: github, placeholder: GH_TOKEN}}
  scan: secrets
""",
        f"""\
- id: github-pr-downloads/$repo
  host: github.com
  purpose: download archives, files and releases of $repo
  requests: {_DOWNLOADS}
  ignore_case: true
  credential: {{secret: github}}
  scan: secrets
""",
        """\
- id: github-pr-raw/$repo
  host: raw.githubusercontent.com
  purpose: read single files of $repo
  requests: ["GET,HEAD /$repo/**"]
  ignore_case: true
  credential: {secret: github, keep: [token]}  # GitHub's own links to private files have a `token`.
  scan: secrets
""",
        *_REDIRECTS,
        """\
- id: github-run-logs
  host: results-receiver.actions.githubusercontent.com
  purpose: gh run view --log
  requests: ["GET /rest/runs/*/logs"]
""",
    ],
    [
        '{allow: "https://github.com/$repo.git", operation: "push:refs/heads/agent/fix"}',
        '{deny: "https://github.com/$repo.git", operation: "push:refs/heads/main"}',
        '{allow: "https://api.github.com/repos/$repo/pulls", method: POST}',
        '{deny: "https://api.github.com/repos/$repo/pulls/1/merge", method: PUT}',
        '{deny: "https://api.github.com/repos/$repo/git/refs/heads/main", method: PATCH}',
        '{deny: "https://api.github.com/repos/$repo/contents/README.md", method: PUT}',
        '{deny: "https://api.github.com/repos/$repo/hooks"}',
        '{deny: "https://api.github.com/repos/$repo/secret-scanning/alerts"}',
        '{allow: api.github.com, operation: "mutation:createPullRequest"}',
        '{allow: api.github.com, operation: "own_mutation:updatePullRequest.pullRequestId"}',
        '{deny: api.github.com, operation: "mutation:updatePullRequest"}',
        '{deny: api.github.com, operation: "mutation:mergePullRequest"}',
        '{deny: api.github.com, operation: "mutation:createCommitOnBranch"}',
        '{deny: api.github.com, operation: "mutation:updateRef"}',
        '{deny: api.github.com, operation: "field:tempCloneToken"}',
    ],
    _GITHUB,
)
_GITHUB_LFS_PUSH = Addition(
    [
        """\
- id: github-lfs-verify/$repo
  host: lfs.github.com
  purpose: confirm uploads of LFS objects to $repo
  requests: ["POST /$repo/objects/*/verify"]
  ignore_case: true
""",
        """\
# All of GitHub shares this store, so a stranger's signed URL works too. To stop that, put the repository's number in
# place of the *. It is in the path of each upload.
- id: github-lfs-uploads
  host: github-cloud.s3.amazonaws.com
  purpose: upload LFS objects
  requests: ["PUT /alambic/media/*/**"]
""",
    ],
    ['{allow: "https://lfs.github.com/$repo/objects/0a/verify", method: POST}'],
)

PRESETS = {"github-read": _GITHUB_READ, "github-pr": _GITHUB_PR, "github-lfs-push": _GITHUB_LFS_PUSH}
