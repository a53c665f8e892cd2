"""When a list that changes is read. The clock is the test's own."""

import json
import time
from types import SimpleNamespace

import pytest

from egressgate.proxy.advisories import __main__ as watcher
from tests.lab.advisories import record


@pytest.fixture
def folder(tmp_path, monkeypatch):
    clock, sent = SimpleNamespace(now=1.0), []
    monkeypatch.setattr(watcher, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=time.process_time))
    watch = watcher._Watch(SimpleNamespace(send=sent.append), str(tmp_path))

    def add(name):
        (tmp_path / f"{name}.json").write_text(json.dumps(record(name)))

    def after(seconds):
        """Return what is reported by a look at the folder, this much later."""
        clock.now += seconds
        sent.clear()
        watch.poll()
        reports = [json.loads(message) for message in sent if message.startswith(b"{")]
        return " ".join(report["summary"] or report["problem"]["cause"] for report in reports)

    return SimpleNamespace(add=add, after=after)


def test_a_folder_is_not_read_while_it_is_being_filled(folder):
    for number in range(5):
        folder.add(f"p{number}")
        assert [folder.after(0.2), folder.after(0.2)] == ["", ""]
    assert folder.after(0.4).startswith("5 records")
    assert folder.after(60) == ""


def test_a_list_that_changes_while_it_is_read_is_read_again(folder, monkeypatch):
    compile_list = watcher.compile_list
    folder.add("a")
    with monkeypatch.context() as patch:
        patch.setattr(watcher, "compile_list", lambda path: (compile_list(path), folder.add("b"))[0])
        assert [folder.after(1), folder.after(1)] == ["", ""]
    assert [folder.after(1), folder.after(1)[:9]] == ["", "2 records"]


def test_a_list_that_never_rests_is_reported(folder):
    reports = []
    for number in range(4):
        folder.add(f"p{number}")
        reports.append(folder.after(4)[:14])
    assert reports == ["", "", "", "keeps changing"]
