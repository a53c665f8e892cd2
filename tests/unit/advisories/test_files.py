"""The forms of a list, and what is said of one that cannot be read."""

import gzip
import io
import json
import os
import random
import tarfile
import zipfile

import pytest

from egressgate.proxy.advisories import files, lists
from egressgate.proxy.advisories.lists import ListProblem, ListUnavailable, compile_list, load_advisories
from egressgate.proxy.policy.ecosystems import Ecosystem
from egressgate.proxy.policy.load.loader import load_policy
from tests.lab.advisories import many, record, tarred, zipped

RECORDS = [record("one", id="MAL-1", summary="caf\u00e9"), record("two", id="MAL-2")]
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False)
FORMS = {
    "array": ARRAY.encode(),
    "lines": "\r\n\r\n".join(map(json.dumps, RECORDS)).encode(),
    "concatenated": "".join(json.dumps(each, indent=2) for each in RECORDS).encode(),
    "bom": ARRAY.encode("utf-8-sig"),
    "utf-16": ARRAY.encode("utf-16"),
    "cp1252": ARRAY.encode("cp1252"),
    "gzip": gzip.compress(ARRAY.encode()),
    "zip": zipped(RECORDS),
    "tar": tarred(RECORDS, "w"),
    "tar that starts like a zip": tarred(RECORDS, "w", folder="PKGS"),
    "tgz": tarred(RECORDS),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "list").write_bytes(data)
        return compile_list(str(tmp_path / "list"))

    return read


def ids(table):
    assert not isinstance(table, ListProblem), table
    return [table.find(Ecosystem.NPM, name, "1.0.0") for name in ("one", "two", "three")]


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(data := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_means_the_same(read, form):
    assert ids(read(FORMS[form])) == ["MAL-1", "MAL-2", None]


@pytest.mark.parametrize("form", ["array", "utf-16", "gzip", "zip", "tar", "tgz"])
def test_no_part_of_a_file_is_taken_for_the_whole(read, form):
    data = FORMS[form]
    end = len(data.rstrip(b"\0")) + 512 if form == "tar" else len(data)
    cuts = {*range(0, end, end // 23), *range(0, end, 512), end - 1}
    assert [cut for cut in cuts if not isinstance(read(data[:cut]), ListProblem)] == []


@pytest.mark.parametrize("form", ["array", "zip", "tar", "tgz"])
def test_damage_is_reported_and_never_raised(read, form):
    rng, results = random.Random(1), []
    for _ in range(100):
        data = bytearray(FORMS[form])
        data[rng.randrange(len(data.rstrip(b"\0")))] ^= rng.randrange(1, 256)
        results.append(read(data))
    assert any(isinstance(each, ListProblem) for each in results)
    if form == "tgz":  # Only there does a checksum cover the names too.
        assert all(ids(each) == ["MAL-1", "MAL-2", None] for each in results if not isinstance(each, ListProblem))


def test_a_folder_is_read_whole_but_for_hidden_and_other_files(tmp_path, monkeypatch):
    for name in ("list/deep/er", "list/..2027", "list/.git"):
        (tmp_path / name).mkdir(parents=True)
    folder = tmp_path / "list"
    (folder / "..2027/one.json").write_text(json.dumps(RECORDS[0]))
    (folder / "one.JSON").symlink_to("..2027/one.json")  # As in a ConfigMap.
    junk = {"__MACOSX/._a.json": "junk", "LICENSE": "junk"}
    (folder / "deep/er/all.zip").write_bytes(zip_of({"a.json": json.dumps(RECORDS[1]), **junk}))
    for name in (".git/a.json", ".one.json.swp", "README.md"):
        (folder / name).write_text("junk")
    assert ids(compile_list(str(folder))) == ["MAL-1", "MAL-2", None]
    assert files.survey(folder).links == [str(folder / "one.JSON")]
    (folder / "z").symlink_to(folder / "deep")
    assert compile_list(str(folder)).describe("list").startswith("In the list of advisories list, z is a link to a")
    monkeypatch.setattr(files, "MAX_LINKS", 1)
    assert compile_list(str(folder)).cause == "has more than 1 symbolic links in it"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"<html>Not found</html>", "is not JSON"),
        (b'{"vulns": []}', "missing required field `id`"),
        (b'{"id": "a"}', "lacks `affected`"),
        (b'{"id": "a", "details": ' + b"[" * 100_000, "is not JSON"),
        (json.dumps(record("a", id="MAL-1\r\nX: y")).encode(), "whose `id` is not like"),
        (json.dumps(record("a", 1.0)).encode(), "Expected `str`, got `float` - at `$[0].versions[0]`"),
        (json.dumps(record("a", ecosystem="\uff4epm")).encode(), "not in ASCII letters"),
        (zip_of({"README": "x"}), "has no .json file"),
        (zip_of({"a.json": ARRAY, "b.json": "{"}), "list, b.json is not JSON"),
        (zip_of({"a.json": ARRAY, "b.zip": "x"}), "has another archive in it"),
        (zip_of({"a.json": ARRAY}, zipfile.ZIP_BZIP2), "another method than deflate"),
        (zip_of({"a.json": ARRAY}, zipfile.ZIP_STORED).replace(b"two", b"owt"), "is a damaged archive"),
        (zip_of({"\u00e9.json": ARRAY}).replace("\u00e9".encode(), b"\xff\xff"), "is a damaged archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(read, data, cause):
    assert cause in read(data).describe("list")


def test_a_pipe_and_a_missing_file_are_refused_at_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    causes = [compile_list(str(tmp_path / name)).cause for name in ("pipe", "missing", "")]
    assert causes == ["is not a file or a folder", "does not exist", "has no .json file in it"]


@pytest.mark.parametrize("pack", [zipped, tarred, lambda records: gzip.compress(json.dumps(list(records)).encode())])
@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [(files, "MAX_DOCUMENT", "in one file"), (files, "MAX_TOTAL", "unpacked"), (lists, "MAX_COMPILED", "of names")],
)
def test_a_list_past_a_limit_is_refused(read, monkeypatch, pack, module, limit, cause):
    monkeypatch.setattr(module, limit, 500)
    assert cause in read(pack(many(30))).cause


def test_an_archive_is_refused_for_what_it_claims_before_any_of_it_is_unpacked(read, monkeypatch):
    monkeypatch.setattr(files, "_MAX_HEADER", 2000)
    assert "a table of contents" in read(zipped(many(50))).cause
    for kind, cause in ((tarfile.REGTYPE, "256 MiB in one file"), (tarfile.GNUTYPE_LONGNAME, "a header of more than")):
        member = tarfile.TarInfo("a.json")
        member.size, member.type = 2**32, kind
        assert cause in read(gzip.compress(member.tobuf() + bytes(2048))).cause
    monkeypatch.setattr(files, "MAX_FILES", 2)
    assert "past 2 files" in read(zip_of(dict.fromkeys(["a.json", "b.json", "c.json"], "not even JSON"))).cause


@pytest.mark.parametrize("content", ["hush: hush", '{"hush": "hush"}', '{"id": "hush"}', '["hush"]'])
@pytest.mark.parametrize("named", ["../home", "../home/hush.json"])
def test_a_strangers_policy_cannot_show_the_users_files(tmp_path, content, named):
    for name in ("home", "project"):
        (tmp_path / name).mkdir()
    (tmp_path / "home/hush.json").write_text(content)
    packages = {"ecosystem": "npm", "index": "https://a.test/", "advisories": [named]}
    (path := tmp_path / "project/egress.yaml").write_text(
        json.dumps({"egress": {"allow": [{"host": "a.test", "packages": packages}]}})
    )
    rules = load_policy(path).allows
    loaded = load_advisories(rules, path)
    with pytest.raises(ListUnavailable) as refusal:
        loaded.find(rules[0].content, "a", "1.0.0")
    assert "hush" not in loaded.problems[0].replace(named, "")
    assert "hush" not in str(refusal.value).replace(named.rpartition("/")[2], "")
    assert str(tmp_path) not in str(refusal.value)
