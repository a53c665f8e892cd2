"""Tests on whole machines. They take long, so only `make test-vm` runs them."""

import subprocess
from contextlib import closing
from io import BytesIO

import pytest

from egressgate.netpolicy.docker.image import IMAGE, build_image
from tests.lab import image
from tests.lab.engine import Engine
from tests.lab.process import BIN, ROOT
from tests.machines.guest import PYTHON, Guest
from tests.machines.node import PAUSE

REGISTRY_IMAGE, STORE_IMAGE = "registry.corp.example/egressgate:0.3.0", "valkey/valkey:9.1-alpine"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A folder of saved images. No image can be pulled, so they are made of this machine's files."""
    folder = tmp_path_factory.mktemp("images")
    engine = Engine(folder).start()
    try:
        image.import_base(engine.client, folder)
        build_image(engine.client, image.BASE, print)
        made = {
            REGISTRY_IMAGE: f"FROM {IMAGE}",
            PAUSE: f'FROM {image.BASE}\nENTRYPOINT ["sleep", "infinity"]',
            STORE_IMAGE: f"FROM {image.BASE}\nRUN ln -s redis-server /bin/valkey-server",
        }
        for tag, recipe in made.items():
            engine.client.images.build(fileobj=BytesIO(recipe.encode()), tag=tag, rm=True)
        for name, tags in {"base": [image.BASE], "node": list(made)}.items():
            subprocess.run(["docker", "-H", engine.url, "save", "-o", folder / f"{name}.tar", *tags], check=True)
    finally:
        engine.stop()
    return folder


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([BIN / "hatchling", "build", "--target=wheel", f"--directory={folder}"], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def guest(wheel, tmp_path_factory):
    """A fresh machine, on which the product is installed from its wheel."""
    with closing(Guest(tmp_path_factory.mktemp("guest")).start()) as guest:
        place = f"/tmp/{wheel.name}"
        guest.feed(wheel, f"cat > {place}; {PYTHON} -m pip install --quiet --no-deps --no-index {place}")
        yield guest
