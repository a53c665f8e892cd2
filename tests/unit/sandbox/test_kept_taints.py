import os

from egressgate.netpolicy.sandbox import kept_taints
from egressgate.netpolicy.sandbox.workspace import storage
from egressgate.proxy.policy.taints import Taint
from tests.lab.repository import empty  # noqa: F401


def test_clearing_a_folder_removes_its_copies_even_if_its_name_is_not_utf_8(empty):  # noqa: F811
    project, other = empty.beside(os.fsdecode(b"project\xff")), empty.beside("other")
    for each in (project, other):
        each.run("put notes")
    kept_taints.clear_marks([kept_taints.Mark(kept_taints.place_of(project.folder), "reader", Taint("private"))])
    assert [len(storage.copies_of(each.folder)) for each in (project, other)] == [0, 1]
