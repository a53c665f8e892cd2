"""Making a gate from the settings."""

import logging

from egressgate.proxy.approvals.queue import Approvals
from egressgate.proxy.approvals.shared_queue import SharedApprovals
from egressgate.proxy.common.errors import SetupError
from egressgate.proxy.common.state import StateDir
from egressgate.proxy.common.state_lock import StateLock
from egressgate.proxy.gate.admission import Services
from egressgate.proxy.gate.connection import Connections
from egressgate.proxy.gate.gate import Gate
from egressgate.proxy.gate.judge import Judge
from egressgate.proxy.gate.ledger import Ledger
from egressgate.proxy.gate.local_addresses import LocalAddresses
from egressgate.proxy.gate.recorder import Recorder
from egressgate.proxy.gate.revalidation import Revalidator
from egressgate.proxy.identity.issuers import agents_by_issuer
from egressgate.proxy.net.client import Outbound
from egressgate.proxy.net.resolver import Resolver
from egressgate.proxy.policy.vetting import NetworkContext
from egressgate.proxy.secrets.cache import SecretCache
from egressgate.proxy.secrets.known import KnownSecrets
from egressgate.proxy.server.loaded_files import LoadedFiles
from egressgate.proxy.server.settings import Settings
from egressgate.proxy.store.shared import SharedStore
from egressgate.proxy.store.sqlite import SqliteDatabase
from egressgate.proxy.store.store import Store
from egressgate.proxy.store.writer import Writer

logger = logging.getLogger(__name__)


def make_gate(
    settings: Settings, files: LoadedFiles, lock: StateLock, recorder: Recorder, resolver: Resolver, outbound: Outbound
) -> Gate:
    context = NetworkContext(sandboxes=settings.sandbox_subnet, fake_addresses=settings.fake_ip_range)
    store, approvals = _open_store(settings, lock)
    approvals.listeners.append(
        lambda entry, action: recorder.write("approval", recorder.describe_approval(entry, action))
    )
    secrets = SecretCache(files.secrets.current, outbound)
    secrets.listeners.append(recorder.metrics.count_fetch)
    judge = Judge(files.policy_in_force, store, agents_by_issuer(files.issuers.current))
    services = Services(
        judge=judge,
        revalidator=Revalidator(judge, Connections(settings.max_client_connections, settings.max_connections)),
        recorder=recorder,
        approvals=approvals,
        secrets=secrets,
        resolver=resolver,
        local_addresses=LocalAddresses(resolver, settings.host_gateway, context),
        upstream=outbound.upstream,
        ledger=Ledger(settings.max_body, settings.max_held, settings.limits),
        known_secrets=KnownSecrets(secrets),
        advisories=files.advisories,
    )
    gate = Gate(services, settings.limits)
    if isinstance(store, SharedStore):
        store.on_worse = gate.revalidator.revalidate_all
    return gate


def _open_store(settings: Settings, lock: StateLock) -> tuple[Store, Approvals]:
    if settings.store_ca and not (settings.store and settings.store.url.startswith("rediss")):
        raise SetupError("--store-ca is for a rediss:// --store. Without the second s, nothing is encrypted.")
    limits = (settings.approval_timeout, settings.max_approvals)
    if settings.store is None:
        own = Store(Writer(SqliteDatabase(StateDir(settings.state_dir).store, lock.hold)), settings.instance_name)
        return own, Approvals(own, *limits)

    # Redis's client would add a sixth to the start of every proxy.
    from egressgate.proxy.store.handover import hand_over_closings
    from egressgate.proxy.store.redis import RedisDatabase

    database = RedisDatabase(settings.store.url, settings.store.label, settings.store_ca)
    hand_over_closings(StateDir(settings.state_dir).store, database)
    shared = SharedStore(database)
    logger.info("Store     %s (shared, so nobody is known by address)", settings.store.label)
    return shared, SharedApprovals(shared, *limits)
