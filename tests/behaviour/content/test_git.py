"""The `git` rule, with real git and git-lfs against `git http-backend`."""

import gzip
import subprocess

import pytest

from tests.lab.endpoints import HOST
from tests.lab.needs import need_programs
from tests.lab.origins import pattern, server_context
from tests.lab.process import clean_environment, policy_text, rule
from tests.lab.smart_git import GitHandler

AGENTS = {"repos": ["acme/app"], "push": ["refs/heads/agent/**"]}
ZERO, SOME = "0" * 40, "1" * 40


class Repository:
    def __init__(self, folder, origin, start):
        self.folder, self.origin, self._start = folder, origin, start
        self.url = f"https://{HOST}:{origin.port}"
        people = {f"GIT_{role}_{part}": "a@b.test" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        self.environment = clean_environment(HOME=folder, GIT_TERMINAL_PROMPT=0, **people)
        self.ok(
            """
            git init -q -b main seed; for n in 1 2 3; do git -C seed commit -q --allow-empty -m $n; done
            for name in app other; do git clone -q --bare seed served/acme/$name.git; done
            """
        )

    def allow(self, git, **more):
        self.proxy = self._start([rule(HOST, self.origin.port, id="code", git=git, **more)])
        self.environment |= {"https_proxy": self.proxy.url, "GIT_SSL_CAINFO": str(self.proxy.ca), "URL": self.url}
        return self.proxy

    def run(self, script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(["sh", "-ec", script], cwd=self.folder, env=self.environment, timeout=170, **pipes)

    def ok(self, script):
        done = self.run(script)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def refused(self, arguments):
        """Push, and return what git said. The origin must have seen no push but git's empty trial."""
        before, refs = len(self.origin.requests), self.refs()
        done = self.run(f"git -C app push {arguments}")
        posts = [seen for seen in self.origin.requests[before:] if seen.path.endswith("/git-receive-pack")]
        assert [seen for seen in posts if seen.headers["Content-Length"] != "4"] == []
        assert (done.returncode, self.refs()) == (1, refs), done.stdout
        return done.stdout

    def refs(self):
        return self.ok("git -C served/acme/app.git for-each-ref --format='%(refname) %(subject)'").splitlines()


@pytest.fixture
def repo(tmp_path, web, start):
    need_programs("git")
    (folder := tmp_path / "git").mkdir()
    return Repository(folder, web(folder / "served", GitHandler, tls=server_context(HOST)), start)


@pytest.mark.parametrize("protocol", [0, 2])
def test_it_clones_and_pushes_its_own_branches_and_no_others(repo, protocol):
    proxy = repo.allow(AGENTS)
    repo.ok(f"git config --global protocol.version {protocol}; git clone -q $URL/acme/app.git")
    repo.ok("git -C app commit -q --allow-empty -m mine; git -C app tag v1; git -C app push -q origin HEAD:agent/a/b")
    assert "refs/heads/agent/a/b mine" in repo.refs()

    said = repo.refused("origin HEAD:main")
    assert "! [remote rejected] HEAD -> main (egressgate refused it: content_not_allowed)" in said
    assert "remote: egressgate refused this request (content_not_allowed). Rule code does not allow push:" in said
    assert "agent/two (egressgate refused the whole push" in repo.refused("origin HEAD:refs/heads/agent/two HEAD:main")
    assert "[remote rejected] v1" in repo.refused("origin v1")
    assert "`delete: true`" in repo.refused("origin :agent/a/b")
    repo.refused("origin HEAD:refs/heads/agent-x")

    seen = len(repo.origin.requests)
    assert "remote: egressgate refused" in repo.run("git clone $URL/acme/other.git").stdout
    assert len(repo.origin.requests) == seen
    allowed = proxy.record(verdict="allow", operation="push:refs/heads/agent/a/b")
    assert (allowed["repository"], allowed["method"]) == ("acme/app", "POST")
    assert proxy.record("request", operation="push:refs/heads/agent/a/b")["status"] == 200
    assert [record["operation"] for record in proxy.records(reason="content_not_allowed")] == [
        *("push:refs/heads/main", "push:refs/heads/main", "push:refs/tags/v1"),
        *("delete:refs/heads/agent/a/b", "push:refs/heads/agent-x"),
    ]


def test_tags_deletes_options_shallow_and_signed_pushes(repo):
    need_programs("ssh-keygen")
    repo.allow(
        {"repos": "acme/*", "push": ["refs/heads/agent/*", "refs/tags/v*"], "delete": True, "push_options": "ci.*"}
    )
    repo.ok(
        """
        git -C served/acme/app.git config receive.advertisePushOptions true
        git -C served/acme/app.git config receive.certNonceSeed seed
        ssh-keygen -q -t ed25519 -N '' -f key; git config --global gpg.format ssh
        git config --global user.signingKey $PWD/key
        git clone -q --depth 1 $URL/acme/app; cd app; git commit -q --allow-empty -m mine; git tag -am release v1
        git push -q origin v1 HEAD:refs/heads/agent/gone; git push -q origin :agent/gone
        git push -q -o ci.skip origin HEAD:refs/heads/agent/option
        git push -q --signed -o ci.variable=a origin HEAD:refs/heads/agent/signed
        """
    )
    assert repo.refs() == [
        *("refs/heads/agent/option mine", "refs/heads/agent/signed mine", "refs/heads/main 3", "refs/tags/v1 release"),
    ]
    assert "[remote rejected] HEAD -> main" in repo.refused("--signed origin HEAD:main")
    said = repo.refused("-o merge_request.auto_merge=private origin HEAD:refs/heads/agent/merge")
    assert "does not allow push_option:merge_request.auto_merge." in said
    assert "private" not in repo.proxy.log.read_text()


@pytest.mark.parametrize("written", ["Acme Corp/café (old)", "Acme%20Corp/caf%C3%A9%20(old)", "Acme Corp/*"])
def test_a_repositorys_path_may_have_spaces_and_accents(repo, written):
    proxy = repo.allow(AGENTS | {"repos": [written]})
    repo.ok("git clone -q --bare seed 'served/Acme Corp/café (old).git'")
    repo.ok("git clone -q $URL/Acme%20Corp/caf%C3%A9%20%28old%29.git app; git -C app push -q origin HEAD:agent/a")
    assert "! [remote rejected] HEAD -> other" in repo.refused("origin HEAD:other")
    assert proxy.record(verdict="allow", operation="push:refs/heads/agent/a")["repository"].startswith("Acme Corp/caf")


def test_lfs_downloads_and_uploads_only_where_it_may_push(repo):
    need_programs("git-lfs")
    proxy = repo.allow(AGENTS)
    commit = "echo {} > app/big.bin; git -C app add -A; git -C app commit -qm large"
    repo.ok("git lfs install; git clone -q $URL/acme/app.git; cd app; git lfs track '*.bin'")
    repo.ok(commit.format("large") + "; git -C app push -q origin HEAD:refs/heads/agent/lfs")

    proxy.reload(policy_text([rule(HOST, repo.origin.port, git={"repos": ["acme/app"]})]))
    assert repo.ok("git clone -q -b agent/lfs $URL/acme/app.git copy; cat copy/big.bin") == "large\n"
    repo.ok(commit.format("larger"))
    assert "egressgate refused this request" in repo.refused("origin HEAD:refs/heads/agent/lfs")
    assert len(list(repo.folder.glob("served/lfs-*"))) == 1


@pytest.mark.parametrize("large", [80 * 10**6, pytest.param(500 * 10**6, marks=pytest.mark.long)])
def test_a_large_push_streams_in_flat_memory_or_is_refused_readably(repo, large):
    proxy = repo.allow(AGENTS, scan="secrets")
    repo.ok("git config --global core.compression 0; git config --global core.bigFileThreshold 1m")
    repo.ok("git clone -q $URL/acme/app.git")
    before = proxy.peak_memory()
    for name, size in (("small", 5 * 10**6), ("large", large)):
        with (repo.folder / "app" / name).open("wb") as file:
            file.writelines(pattern(size))
        repo.ok(f"git -C app add {name}; git -C app commit -qm {name}")
        if name == "small":
            assert "! [remote rejected] HEAD -> main" in repo.refused("origin HEAD:main")
    repo.ok("git -C app push -q origin HEAD:refs/heads/agent/large")
    assert "refs/heads/agent/large large" in repo.refs()
    assert proxy.record("request", operation="push:refs/heads/agent/large")["bytes_up"] > large
    assert proxy.peak_memory() - before < 40 * 2**20
    repo.ok("rm -rf app served")


def push(ref, rest=b"0000PACK"):
    line = f"{ZERO} {SOME} {ref}\0 report-status".encode()
    return b"%04x%s%s" % (len(line) + 4, line, rest)


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_no_other_spelling_gets_a_push_past_the_rule(site):
    site.start(git=AGENTS, requests=["* /**"])
    route = "/acme/app.git/git-receive-pack"
    for path in (
        *(f"{route}/", f"{route}?x=1", "/acme/app.git//git-receive-pack", "/acme/app.git/GIT-RECEIVE-PACK"),
        *(
            "/acme/app.git/git%2Dreceive-pack",
            f"{route};a",
            *(f"/acme/app{odd}/git-receive-pack" for odd in ("%20", "%2Fx", "%2541", "%3Bx", "%EF%BC%8Fx")),
            "/acme/other.git/git-receive-pack/acme/app/git-upload-pack",
        ),
    ):
        assert site.send(path, "POST", body=push("refs/heads/main")).reason == "content_unreadable", path
    good = push("refs/heads/agent/a")
    assert site.send(route, "POST", ("content-encoding", "gzip"), body=good).reason == "content_unreadable"
    assert site.send(route, "PUT", ("x-http-method-override", "POST"), body=good).reason == "content_unreadable"
    assert site.send(route, "POST", body=push("refs/heads/agent/../main")).reason == "content_unreadable"
    assert site.send("/acme/other/git-receive-pack", "POST", body=good).reason == "content_not_allowed"
    assert b"ng refs/heads/main" in site.send(route, "POST", body=push("refs/heads/main")).body
    assert (site.seen, site.origin.connections) == ([], 0)

    assert site.send(route, "POST", body=good).reason is None
    assert site.send("/acme/app/archive/main.zip").reason is None
    assert [bytes(seen.body) for seen in site.seen] == [good, b""]


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_a_push_that_is_compressed_as_jgit_does_is_judged_and_sent_on_decoded(site):
    site.start(git=AGENTS, settings={"max_body": "1MiB"})

    def send(body):
        return site.send("/acme/app.git/git-receive-pack", "POST", ("content-encoding", "gzip"), body=body)

    good = push("refs/heads/agent/a") + bytes(100_000)
    assert b"ng refs/heads/main" in send(gzip.compress(push("refs/heads/main"))).body
    assert send(gzip.compress(good)[:-9]).reason == "content_unreadable"
    assert send(gzip.compress(good * 20)).reason == "body_too_large"
    assert site.seen == []
    assert send(gzip.compress(good)).reason is None
    assert [(bytes(seen.body), "content-encoding" in seen.headers) for seen in site.seen] == [(good, False)]
