import socket
import uuid
from pathlib import Path

import pytest

import pawlgate
from enforcer import DEADLINE, Enforcer


@pytest.fixture(scope="session")
def policy():
    return Path(__file__).with_name("policy.yaml")


@pytest.fixture(scope="session")
def enforcer(policy, tmp_path_factory):
    with Enforcer(policy, tmp_path_factory.mktemp("data")) as enforcer:
        yield enforcer


@pytest.fixture(scope="session")
def client(enforcer):
    return pawlgate.Client(enforcer.url, patience=DEADLINE, approval_wait=DEADLINE)


@pytest.fixture
def conversation(client, enforcer):
    """A fresh one, not yet entered."""
    return client.conversation(enforcer.token, uuid.uuid4().hex)


@pytest.fixture
def dead_url():
    """A port that is held, so that nothing else takes it, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
