"""The GitHub presets, with real gh, git, git-lfs and curl against a mock, in a network namespace with no way out."""

import json
import secrets
import shlex
import subprocess
from contextlib import closing

import pytest
import yaml

from egressgate.proxy.policy.terms import PLACEHOLDER
from tests.lab.dns import Dns
from tests.lab.github import HOSTS, GitHub
from tests.lab.namespaces import Namespace
from tests.lab.needs import conda_program, need_programs
from tests.lab.process import Proxy, clean_environment, egressgate

pytestmark = pytest.mark.xdist_group("github")

PRESETS = (("github-read", "acme/docs"), ("github-pr", "acme/app"), ("github-lfs-push", "acme/app"))


class Workplace:
    """A clone of acme/app, and the programs of an agent that has only the placeholder."""

    def __init__(self, folder, namespace, github, proxy):
        self.folder, self.namespace, self.github, self.proxy = folder, namespace, github, proxy
        people = {f"GIT_{role}_{part}": "a@b.test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        trust = dict.fromkeys(("SSL_CERT_FILE", "GIT_SSL_CAINFO", "CURL_CA_BUNDLE"), proxy.ca)
        quiet = {"GH_NO_UPDATE_NOTIFIER": 1, "GH_PROMPT_DISABLED": 1, "DO_NOT_TRACK": 1, "GIT_TERMINAL_PROMPT": 0}
        self.environment = clean_environment(HOME=folder, GH_TOKEN=PLACEHOLDER, **people, **trust, **quiet)
        self.environment["GIT_HTTP_PROXY_AUTHMETHOD"] = "basic"

    def become(self, agent, gh="gh"):
        with self.namespace.entered():
            token = self.proxy.call("tokens", agent=agent, principal="someone@corp.example").json()["token"]
        self.environment["https_proxy"] = self.proxy.url.replace("//", f"//{agent}:{token}@")
        self.agent, self.gh = agent, gh

    def run(self, script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "stdin": subprocess.DEVNULL}
        command = ["bash", "-ec", f'gh() {{ command {self.gh} "$@"; }}; {script}']
        with self.namespace.entered():
            return subprocess.run(command, cwd=self.folder, env=self.environment, timeout=60, **pipes)

    def ok(self, script):
        done = self.run(script)
        assert done.returncode == 0, f"{script}\n{done.stdout}"
        return done.stdout

    def refused(self, script):
        """Return what the program said. GitHub must have changed nothing."""
        before = len(self.github.mutations), len(self.refusals())
        done = self.run(script)
        assert (done.returncode > 0, len(self.github.mutations)) == (True, before[0]), f"{script}\n{done.stdout}"
        assert len(self.refusals()) > before[1], f"{script}\n{done.stdout}"
        return done.stdout

    def refusals(self):
        return self.proxy.records(verdict="deny", agent=self.agent)

    def graphql(self, query, **more):
        return f"gh api graphql --input - <<< {shlex.quote(json.dumps({'query': query, **more}))}"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    need_programs("gh", "git", "git-lfs", "curl")
    folder, token = tmp_path_factory.mktemp("github"), secrets.token_hex(20)
    (policy := folder / "egress.yaml").write_text("egress: {allow: []}")
    for preset in PRESETS:
        assert egressgate("allow", "--preset", *preset, cwd=folder, HOME=folder).returncode == 0
    written = yaml.safe_load(policy.read_text())
    for rule in written["egress"]["allow"]:
        rule["resolves_to"] = ["127.0.0.1"]
    policy.write_text(yaml.safe_dump(written))
    (folder / "hosts").write_text(f"127.0.0.1 {' '.join(HOSTS)}\n")
    (folder / "keys.yaml").write_text("secrets: {github: {env: GH_TOKEN}}")
    with closing(Namespace()) as namespace:
        with namespace.entered():
            github, dns = GitHub(folder / "served", port=443), Dns()
            proxy = Proxy(folder, hosts_file=folder / "hosts", secrets=folder / "keys.yaml", resolver=dns.address)
            proxy.environment["GH_TOKEN"] = token
            proxy.start()
        with closing(github), closing(dns):
            place = Workplace(folder, namespace, github, proxy)
            place.token = token
            place.become("seed")
            place.ok("git init -q -b main seed; git -C seed commit -q --allow-empty -m First")
            place.ok("git clone -q --bare seed served/acme/app.git")
            yield place
            proxy.stop()


@pytest.fixture
def agent(place):
    place.become(f"agent-{secrets.token_hex(4)}")
    return place


@pytest.fixture(params=["the system's", "conda-forge's"])
def gh(request, agent):
    if request.param == "conda-forge's":
        agent.gh = conda_program("gh", "docs/development.md", "gh")
    return agent


def test_the_daily_commands_of_gh_work_with_no_refusal(gh):
    name = gh.agent
    gh.ok(f"gh repo clone Acme/App {name}; cd {name}; git switch -qc agent/{name}; git commit -q --allow-empty -m Fix")
    before = len(gh.github.mutations)
    for command, said in {
        "git push -u origin HEAD": "[new branch]",
        "gh auth status": "robot",
        "gh pr create --title Fix --body Text --label bug --assignee ada --reviewer ada": "/pull/",
        "gh pr view": "Fix",
        "gh pr view 1 --json title,comments": "Theirs",
        "gh pr list": "Theirs",
        "gh pr diff": "diff --git",
        "gh pr checks": "build",
        "gh pr status": "Fix",
        "gh pr comment --body Done": "#issuecomment",
        "gh pr edit --title Better --add-label docs": "/pull/",
        "gh pr ready --undo": "draft",
        "gh pr close $(git branch --show-current)": "Closed",
        "gh issue view 7": "It fails.",
        "gh issue list": "A bug",
        "gh run list": "Nightly",
        "gh run view 5": "build",
        "gh run view 5 --log-failed": "one test failed",
        "gh repo view": "The app.",
        "gh api --paginate repos/Acme/App/issues --jq '.[].number'": "7\n8\n",
    }.items():
        assert said in gh.ok(f"cd {name}; {command}"), command
    assert gh.refusals() == []
    changes = gh.github.mutations[before:]
    assert any(given.get("labelIds") == ["L_1"] for _, given in changes)
    assert {"addComment", "addLabelsToLabelable", "closePullRequest"} <= {name for name, _ in changes}


def test_gh_changes_no_pull_request_but_this_agents_own(gh):
    number = gh.ok(f"gh pr create -R acme/app -t Fix -b Text -H agent/{gh.agent} -B main").split("/")[-1].strip()
    for command in ("edit 1 --title Mine", "edit 1 --add-label bug", "comment 1 --body Hi", "close 1"):
        assert "only what this agent created" in gh.refused(f"gh pr {command} -R acme/app")
    gh.refused(f"gh pr merge {number} --squash -R acme/app")
    gh.refused("gh pr review 1 --approve -R acme/app")
    gh.refused("gh api -X PATCH repos/acme/app/pulls/1 -f title=Mine")
    gh.ok(f"gh pr comment {number} --body Mine -R acme/app")
    gh.become("another", gh.gh)
    gh.refused(f"gh pr comment {number} --body Mine -R acme/app")


def test_no_other_way_to_write_it_makes_a_pull_request_an_agents_own(agent):
    create = 'createPullRequest(input: {title: "PR_1", headRefName: "agent/a"})'
    plain, aliased = (f"{{ {create} {{ pullRequest {{ {field} }} }} }}" for field in ("id", "id: title"))
    agent.ok(agent.graphql(f"mutation {aliased}"))
    agent.ok(agent.graphql(f"mutation A {plain} mutation B {aliased}", operationName="B"))
    agent.ok("gh pr view 1 -R acme/app --json id")
    made = agent.ok(agent.graphql(f"mutation {plain}"))
    own = json.loads(made)["data"]["createPullRequest"]["pullRequest"]["id"]

    def close(arguments):
        return f"closePullRequest({arguments}) {{ clientMutationId }}"

    mine, theirs = (close(f'input: {{pullRequestId: "{each}"}}') for each in (own, "PR_1"))
    by_variable = f"mutation($in: ClosePullRequestInput!) {{ {close('input: $in')} }}"
    for query, variables in (
        (f"mutation {{ {theirs} }}", {}),
        (f"mutation {{ a: {mine} ... on Mutation {{ b: {theirs} }} }}", {}),
        (f"""mutation {{ {close(f'input: {{pullRequestId: "PR_1", pullRequestId: "{own}"}}')} }}""", {}),
        (f"""mutation {{ {close(f'pullRequestId: "{own}", input: {{pullRequestId: "PR_1"}}')} }}""", {}),
        (f"""mutation($id: ID = "PR_1") {{ {close("input: {pullRequestId: $id}")} }}""", {"other": own}),
        (by_variable, {"in": {"pullRequestId": "PR_1", "clientMutationId": own}}),
        (by_variable, {"in": {"pullRequestId": own, "PullRequestID": "PR_1"}}),
        (by_variable, {"in": {"pullRequestId": [own, "PR_1"]}}),
    ):
        agent.refused(agent.graphql(query, variables=variables))
    agent.ok(agent.graphql(f"mutation {{ {mine} }}"))
    agent.ok(agent.graphql(by_variable, variables={"in": {"pullRequestId": own}}))


def test_what_holds_secrets_is_refused(agent):
    before = len(agent.github.requests)
    for route in (
        *("repos/acme/app/hooks", "repos/Acme/App/HOOKS/1/deliveries", "repositories/9/hooks", "user/keys"),
        *("repos/acme/app/secret-scanning/alerts", "repositories/9/secret-scanning/alerts", "repos/acme/app/keys"),
        *("repos/acme/app/actions/variables", "repos/acme/app/dependabot/alerts", "repos/acme/other/issues"),
        *("repos/acme/app", "repos/acme/app/", "repositories/9"),  # The answer has `temp_clone_token`.
    ):
        agent.refused(f"gh api {route}")
    query = '{ repository(owner: "acme", name: "app") { ...f } } fragment f on Repository { name: tempCloneToken }'
    assert "does not allow field:tempCloneToken" in agent.refused(agent.graphql(query))
    assert agent.github.requests[before:] == []


def test_archives_raw_files_releases_and_lfs_arrive(agent):
    for url, host in {
        "github.com/Acme/App/archive/refs/heads/main.tar.gz": "codeload.github.com",
        "api.github.com/repos/acme/app/tarball/main": "codeload.github.com",
        "github.com/acme/app/raw/main/README.md": "raw.githubusercontent.com",
        "raw.githubusercontent.com/Acme/App/main/README.md?token=signed": "raw.githubusercontent.com",
        "github.com/acme/app/releases/download/v1/app.zip": "release-assets.githubusercontent.com",
    }.items():
        assert agent.ok(f"curl -fsSL https://{url}") == f"from {host}"
    agent.ok("git lfs install; git clone -q https://github.com/Acme/App large; cd large; git lfs track '*.bin'")
    agent.ok("cd large; echo large > a.bin; git add -A; git commit -qm Large; git push -q origin HEAD:agent/large")
    assert agent.ok("git clone -q -b agent/large https://github.com/acme/app copy; cat copy/a.bin") == "large\n"
    assert agent.refusals() == []
    for url in ("raw.githubusercontent.com/acme/other/main/a", "codeload.github.com/acme/other/zip/main"):
        agent.refused(f"curl -fsS https://{url}")
    agent.refused("git -C large push origin HEAD:refs/heads/Agent/large")


def test_beside_github_read_neither_the_placeholder_nor_the_token_goes_with_a_read(agent):
    agent.ok("gh api repos/acme/docs/issues || gh api repos/acme/app/issues")
    assert [seen.headers["Authorization"] for seen in agent.github.requests[-2:]] == [None, f"Bearer {agent.token}"]
