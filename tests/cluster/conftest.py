import os

import pytest

from tests.support.cluster import Postgres, Temporal, sql
from trimtab.runs.stores.postgres import _stores


@pytest.fixture(autouse=True)
def no_real_servers(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PG", "TEMPORAL_")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def postgres():
    # Only processes are killed here, and recovery is slow when it has to sync every file.
    with Postgres(fsync=False) as server:
        yield server


@pytest.fixture(scope="session")
def temporal():
    with Temporal() as server:
        yield server


@pytest.fixture
def url(postgres):
    url = postgres.new_database()
    yield url
    while _stores:
        _, store = _stores.popitem()
        store._leases.forked()  # Forget claims that the test left, or they would be renewed for ever.
        store.close()
    sql(postgres.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")
