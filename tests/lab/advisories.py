"""OSV records, and the forms in which operators supply them."""

import io
import json
import tarfile
import zipfile

RUST = "crates.example"
"""OSV's name for this ecosystem is recognised by its first word."""


def record(name, *versions, id="MAL-2027-1", ecosystem="npm", events=None, **fields):
    """With no `versions` and no `events`, it covers every version. `events` are pairs, such as ("fixed", "2.0.0")."""
    affected = {"package": {"ecosystem": ecosystem, "name": name}, "versions": list(versions)}
    if events or not versions:
        affected["ranges"] = [
            {"type": "ECOSYSTEM", "events": [dict([each]) for each in events or [("introduced", "0")]]}
        ]
    return {"id": id, "modified": "2027-01-01T00:00:00Z", "affected": [affected], **fields}


def many(count, ecosystem="npm"):
    """Yield records for the packages decoy-0 and on, each about as large as one of OpenSSF's."""
    for number in range(count):
        versions = [f"1.{number % 7}.{patch}" for patch in range(number % 4)]
        details = f"The package decoy-{number} was found to hold malicious code. " * 12
        yield record(f"decoy-{number}", *versions, id=f"MAL-2027-{number}", ecosystem=ecosystem, details=details)


def zipped(records):
    """Return an archive like OSV's all.zip, with a file for each record."""
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for each in records:
            archive.writestr(f"{each['id']}.json", json.dumps(each))
    return data.getvalue()


def tarred(records, mode="w:gz", folder="./osv"):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode=mode) as archive:
        for each in records:
            member, content = tarfile.TarInfo(f"{folder}/{each['id']}.json"), json.dumps(each).encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()
