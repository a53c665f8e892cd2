import re
import subprocess

from tests.lab.process import ROOT, clean_environment
from tests.lab.waiting import eventually


def test_the_readmes_first_screen_does_what_it_shows(namespace, prepare, cleanup):
    readme = (ROOT / "README.md").read_text()
    server, refused, refusal, allowed, answer = re.findall(
        r"^(?:\$ (?=python3|curl)|(?=HTTP/))(.*)", readme, re.MULTILINE
    )
    proxy = prepare(text=(policy := (ROOT / "egress.yaml").read_text()), listen=None).start()
    origin = cleanup.enter_context(subprocess.Popen(f"exec {server.removesuffix('&')}", shell=True, cwd=ROOT))
    cleanup.callback(origin.kill)

    def shows(command):
        return subprocess.check_output(command, shell=True, env=clean_environment(), text=True).strip()

    assert shows(refused) == refusal
    proxy.reload(policy.replace("  allow:\n", "  allow:\n" + re.search(r"Add the line `(.*?)`", readme)[1] + "\n", 1))
    eventually(lambda: shows(allowed) == answer)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
