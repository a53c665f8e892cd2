import shutil
from contextlib import closing

from tests.lab.needs import need_programs
from tests.lab.origins import CA
from tests.lab.process import BIN, clean_environment
from tests.lab.registries import HOUR, PyPI
from tests.lab.repositories import put
from tests.lab.unprivileged import as_user
from tests.system.guides.reader import Reader
from tests.system.sandboxes.conftest import users_folder

PUBLIC, INDEX, FILES = "203.0.114.1", "index.pkg.example", "files.pkg.example"


def test_a_reader_installs_only_what_is_old_enough_and_not_malicious(namespace, registry, tmp_path, cleanup):
    need_programs("bwrap", "setpriv", "curl")
    namespace(PUBLIC)
    pypi = registry(PyPI, INDEX, files_host=FILES, host=PUBLIC, port=443)
    old, new = pypi.add("sample", "1.0.0"), pypi.add("sample", "2.0.0", age=HOUR)
    pypi.add("stealer", "1.0.0")
    folder, home = users_folder(), users_folder()
    cleanup.callback(shutil.rmtree, folder)
    cleanup.callback(shutil.rmtree, home)
    settings = {".config/pip/pip.conf": f"[global]\nindex-url = {pypi.index}\n"}
    put(home, settings | {"hosts": f"{PUBLIC} {INDEX} {FILES}\n", "ca.pem": CA.cert_pem.bytes().decode()})
    environment = clean_environment(
        HOME=home,
        PATH=f"{BIN}:/usr/bin:/bin",
        EGRESSGATE_HOSTS_FILE=home / "hosts",
        EGRESSGATE_ORIGIN_CA=home / "ca.pem",
    )
    urls = {f"https://{FILES}/packages/{new.filename}": new.url}
    reader = Reader("docs/packages.md", as_user("bash"), folder, environment, tmp_path, urls)
    cleanup.enter_context(closing(reader)).run("egressgate init")

    for section in list(reader.unread):
        reader.follow(section)
    assert set(pypi.downloads) == {old}
