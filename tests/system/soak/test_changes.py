"""The policy changes under load, and the process dies under load."""

import signal

from tests.lab import wire
from tests.lab.process import raw
from tests.lab.waiting import PATIENCE, eventually
from tests.system.soak.scale import LONG, rounds

RELOADS = 100 if LONG else 20
BREAKAGES = (
    lambda text: text + "  deny_explict: [a.test]\n",
    lambda text: text + "  tests: [\n",
    lambda text: text + "  include: [missing.yaml]\n",
    lambda text: text.replace("default: deny", "default: allow"),
    lambda text: "",
)


def save(proxy, text):
    draft = proxy.policy.with_suffix(".new")
    draft.write_text(text)
    draft.replace(proxy.policy)
    proxy.process.send_signal(signal.SIGHUP)


def test_reloads_of_which_some_are_broken(soak, settle):
    rig = soak()
    proxy, world, standing = rig.proxy, rig.world, rig.echo_tunnel()

    def status(name):
        return proxy.connect(f"{name}:{world.echo.port}").status

    def load(name):
        """A tunnel that only this policy allows."""
        save(proxy, world.policy(raw(name, world.echo)))
        eventually(lambda: status(name) == 200)
        return proxy.tunnel(name, world.echo.port)

    def reject(breakage):
        """If any part of it were used, the forbidden origin would be open to the client that keeps trying it."""
        before = proxy.output.count("POLICY NOT RELOADED")
        save(proxy, breakage(world.policy(raw("unlisted.test", world.forbidden))))
        eventually(lambda: proxy.output.count("POLICY NOT RELOADED") > before)

    name = "first.test"
    tunnel = load(name)
    for number in range(RELOADS):
        if number % 4 == 1:
            reject(BREAKAGES[number % len(BREAKAGES)])
            assert wire.echoes(tunnel)
            assert status(name) == 200
        else:
            with tunnel as revoked:
                tunnel = load(successor := f"n{number}.test")
                assert wire.read_to_end(revoked) == b""
            assert status(name) == 403
            name = successor
        assert wire.echoes(standing)
    tunnel.close()
    standing.close()
    settle(rig)
    assert len(rig.records("policy", action="loaded")) >= RELOADS * 3 / 4
    assert len(rig.records("policy", action="rejected")) >= RELOADS / 4


def test_kill_9_and_a_restart(soak, settle):
    rig = soak()
    for _ in rounds():
        with rig.echo_tunnel() as standing:
            rig.proxy.process.send_signal(signal.SIGKILL)
            assert rig.proxy.process.wait(PATIENCE) == -signal.SIGKILL
            assert wire.read_to_end(standing) == b""
        eventually(lambda: len({name for name, error in rig.load.failures if "Refused" in error}) == len(rig.load.done))
        rig.proxy.start()
        rig.load.recovers()
    settle(rig)
