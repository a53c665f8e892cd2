"""A mock of GitHub for real `gh`, git and git-lfs. One server answers for all of `HOSTS`, each as GitHub's does.

It has the repository acme/app, in which pull request 1 and issue 7 are someone else's. Git's side is served from
acme/app.git in its folder.
"""

import io
import json
import re
import zipfile
from pathlib import Path
from urllib.parse import parse_qs

from graphql import parse
from graphql.language import ast
from graphql.utilities import value_from_ast_untyped

from tests.lab.origins import Web, server_context
from tests.lab.smart_git import GitHandler

HOSTS = (
    *("github.com", "api.github.com", "codeload.github.com", "lfs.github.com", "github-cloud.s3.amazonaws.com"),
    *(
        f"{name}.githubusercontent.com"
        for name in ("raw", "github-cloud", "release-assets", "results-receiver.actions")
    ),
)
_WHEN = "2026-01-01T00:00:00Z"
_RUN = {"id": 5, "name": "CI", "workflow_id": 3, "status": "completed", "conclusion": "failure", "event": "push"}
_RUN |= {"display_title": "Nightly", "head_branch": "main", "created_at": _WHEN, "updated_at": _WHEN}
_RUN |= {"jobs_url": "https://api.github.com/repos/acme/app/actions/runs/5/jobs"}
_STEP = {"name": "test", "number": 1, "status": "completed", "conclusion": "failure"}
_WORKFLOW = {"id": 3, "name": "CI", "path": ".github/workflows/ci.yml", "state": "active"}
_REST = {
    "": {"full_name": "acme/app"},
    "/actions/runs": {"total_count": 1, "workflow_runs": [_RUN]},
    "/actions/runs/5": _RUN,
    "/actions/runs/5/jobs": {"jobs": [_STEP | {"id": 6, "run_id": 5, "name": "build", "steps": [_STEP]}]},
    "/actions/runs/5/artifacts": {"artifacts": []},
    "/actions/workflows": {"workflows": [_WORKFLOW]},
    "/actions/workflows/3": _WORKFLOW,
    "/check-runs/6/annotations": [],
    "/readme": {"name": "README.md", "content": "VGhlIGFwcC4="},
}


class GitHub(Web):
    def __init__(self, folder, **options):
        self.pulls = [_pull(1, "Theirs", "their-branch")]
        self.mutations = []
        """The name and the input of each."""
        super().__init__(folder, _Handler, tls=server_context(*HOSTS), **options)

    def queries(self):
        issue = {
            "__typename": "Issue",
            "id": "I_7",
            "number": 7,
            "title": "A bug",
            "state": "OPEN",
            "body": "It fails.",
        }
        repository = {"id": "R_1", "databaseId": 9, "name": "app", "owner": {"login": "acme"}, "hasIssuesEnabled": True}
        repository |= {"viewerPermission": "WRITE", "defaultBranchRef": {"name": "main"}, "tempCloneToken": "clone-me"}
        repository |= {
            "labels": _list({"id": "L_1", "name": "bug"}, {"id": "L_2", "name": "docs"}),
            "label": {"id": "L_1", "name": "bug"},
            "assignableUsers": _list({"id": "U_2", "login": "ada"}),
            "issues": _list(issue),
            "issue": issue,
            "issueOrPullRequest": issue,
            "pullRequest": lambda number: self.pulls[number - 1],
            "pullRequests": lambda headRefName=None, **_: _list(
                *(each for each in self.pulls if headRefName in (None, each["headRefName"]))
            ),
        }
        return {
            "repository": repository,
            "user": {"id": "U_2", "login": "ada"},
            "viewer": {"id": "U_1", "login": "robot"},
            "node": lambda id: next(each for each in self.pulls if each["id"] == id),
            "search": _list(self.pulls[0]) | {"issueCount": 1},
            "__type": {"fields": []},
        }

    def mutate(self, name, input):
        self.mutations.append((name, input))
        if name == "createPullRequest":
            self.pulls.append(_pull(len(self.pulls) + 1, input["title"], input["headRefName"]))
        comment = {"node": {"url": "https://github.com/acme/app/pull/2#issuecomment-1"}}
        return {"pullRequest": self.pulls[-1], "commentEdge": comment}


def _list(*nodes):
    edges = [{"node": node} for node in nodes]
    return {"nodes": list(nodes), "edges": edges, "totalCount": len(nodes), "pageInfo": {"hasNextPage": False}}


def _pull(number, title, branch):
    check = {"__typename": "CheckRun", "name": "build", "status": "COMPLETED", "conclusion": "SUCCESS"}
    return {
        "id": f"PR_{number}",
        "number": number,
        "title": title,
        "state": "OPEN",
        "url": f"https://github.com/acme/app/pull/{number}",
        "baseRefName": "main",
        "headRefName": branch,
        "headRepositoryOwner": {"login": "acme"},
        "mergeStateStatus": "CLEAN",
        "commits": _list({"commit": {"statusCheckRollup": {"contexts": _list(check)}}}),
    }


def _execute(request, github):
    """Answer just the fields that were asked for, since gh refuses any other. An unknown one is null."""
    definitions = parse(request["query"]).definitions
    fragments = {each.name.value: each for each in definitions if isinstance(each, ast.FragmentDefinitionNode)}
    operations = [each for each in definitions if isinstance(each, ast.OperationDefinitionNode)]
    named = (each for each in operations if each.name and each.name.value == request.get("operationName"))
    operation = next(named, operations[0])

    def select(value, selections):
        if isinstance(value, list):
            return [select(each, selections) for each in value]
        if value is None or selections is None:
            return value
        answer = {}
        for node in selections.selections:
            if not isinstance(node, ast.FieldNode):
                fragment = fragments[node.name.value] if isinstance(node, ast.FragmentSpreadNode) else node
                answer |= select(value, fragment.selection_set)
                continue
            variables = request.get("variables")
            given = {each.name.value: value_from_ast_untyped(each.value, variables) for each in node.arguments or ()}
            found = value(node.name.value, **given) if callable(value) else value.get(node.name.value)
            answer[(node.alias or node.name).value] = select(
                found(**given) if callable(found) else found, node.selection_set
            )
        return answer

    is_mutation = operation.operation is ast.OperationType.MUTATION
    return {"data": select(github.mutate if is_mutation else github.queries(), operation.selection_set)}


class _Handler(GitHandler):
    def do_GET(self):
        self.path = re.sub("(?i)/acme/app", "/acme/app", self.path)
        path, host = self.path.partition("?")[0], self.headers["Host"].partition(":")[0]
        if host == "api.github.com":
            return self._api(path)
        if host != "github.com":
            return self._storage(host, path)
        if path.endswith("/info/lfs/objects/batch"):
            return self._batch()
        moved = {
            "archive": "codeload.github.com/acme/app/tar.gz/main",
            "raw": "raw.githubusercontent.com/acme/app/main/README.md",
            "releases": "release-assets.githubusercontent.com/github-production-release-asset/9/a?sig=signed",
        }
        if place := moved.get(path.removeprefix("/acme/app/").partition("/")[0]):
            return self.answer(b"", 302, Location=f"https://{place}")
        return super().do_GET()

    do_POST = do_PUT = do_PATCH = do_GET

    def _json(self, value, status=200, **headers):
        self.answer(json.dumps(value).encode(), status, **{"Content-Type": "application/json"} | headers)

    def _api(self, path):
        body, route = b"".join(self.body()), re.sub("^/repos/acme/app|^/repositories/9", "", path)
        if path == "/graphql":
            self._json(_execute(json.loads(body), self.server))
        elif path in ("/", "/user"):
            self._json({"login": "robot"}, **{"X-Oauth-Scopes": "repo, read:org"})
        elif route == "/issues" and "page" not in parse_qs(self.path.partition("?")[2]):
            self._json([{"number": 7}], Link='<https://api.github.com/repositories/9/issues?page=2>; rel="next"')
        elif route == "/issues":
            self._json([{"number": 8}])
        elif route.startswith("/pulls/"):
            self.answer(b"diff --git a/README.md b/README.md\n")
        elif route.startswith("/tarball"):
            self.answer(b"", 302, Location="https://codeload.github.com/acme/app/legacy.tar.gz/main?token=signed")
        elif route == "/actions/runs/5/logs":
            place = "results-receiver.actions.githubusercontent.com/rest/runs/5/logs?signature=signed"
            self.answer(b"", 302, Location=f"https://{place}")
        else:
            self._json(_REST.get(route, {"message": "Not Found"}), 200 if route in _REST else 404)

    def _batch(self):
        asked = json.loads(b"".join(self.body()))
        for each in asked["objects"]:
            stored, signed = f"alambic/media/9/{each['oid']}", {"header": {"Authorization": "signed"}}
            each["actions"] = {"download": {"href": f"https://github-cloud.githubusercontent.com/{stored}"}}
            if asked["operation"] == "upload":
                each["actions"] = {
                    "upload": signed | {"href": f"https://github-cloud.s3.amazonaws.com/{stored}"},
                    "verify": signed | {"href": f"https://lfs.github.com/acme/app/objects/{each['oid']}/verify"},
                }
        self._json({"objects": asked["objects"]}, **{"Content-Type": "application/vnd.git-lfs+json"})

    def _storage(self, host, path):
        body, stored = b"".join(self.body()), Path(self.directory, f"lfs-{path.rpartition('/')[2]}")
        if self.command == "PUT":
            stored.write_bytes(body)
        if path.endswith("/logs"):
            with zipfile.ZipFile(data := io.BytesIO(), "w") as logs:
                logs.writestr("build/1_test.txt", "one test failed\n")
            return self.answer(data.getvalue())
        return self.answer(stored.read_bytes() if stored.exists() else f"from {host}".encode())
