import re
import subprocess
import sys

from tests.lab.process import ROOT


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\((docs/.*?\.md)\)", (ROOT / "README.md").read_text(), re.MULTILINE))
    assert listed == {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")}


def test_the_generated_parts_are_up_to_date():
    result = subprocess.run([sys.executable, ROOT / "scripts/generate_docs.py", "--check"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


def test_the_developers_page_names_only_files_that_exist():
    files = [str(path) for top in ("egressgate", "netpolicy", "proxy", "tests") for path in ROOT.glob(f"{top}/**/*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/development.md").read_text())
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
