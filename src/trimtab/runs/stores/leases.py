"""Who is alive across hosts: whoever renewed lately, by the database's clock and no other.

A lapsed lease only lets another driver take the run. What stops the old one from writing is that the
run's row then names another claim.
"""

import threading
import time
from contextlib import suppress

from trimtab.core.errors import StoreError
from trimtab.runs.stores import forks
from trimtab.runs.stores.postgres_server import Server
from trimtab.runs.stores.rows import is_token, new_claim

LEASE_SECONDS = 8
RENEW_SECONDS = 2.0

# Nobody could renew while the server was down, so its start, and the end of its recovery, count as renewals.
LIVE = f"""(renewed_at IS NOT NULL
    AND greatest(renewed_at, pg_postmaster_start_time(), (SELECT max(at) FROM trimtab_recovered))
        > now() - interval '{LEASE_SECONDS} seconds')"""

# A row that is locked is being appended to, which renews it. Waiting for it could deadlock.
_RENEW = """UPDATE trimtab_runs SET renewed_at = now() WHERE key IN (
    SELECT key FROM trimtab_runs WHERE id = ANY(%s) AND claim = ANY(%s) AND renewed_at IS NOT NULL
    FOR UPDATE SKIP LOCKED)"""
_ANNOUNCE = """INSERT INTO trimtab_processes VALUES (%s, now())
    ON CONFLICT (token) DO UPDATE SET renewed_at = now()"""


class Leases:
    """This process's claims, and a thread that renews them for as long as there are any."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self.forked()
        forks.watch(self)

    def forked(self) -> None:
        self._claims: dict[tuple[str, int], int] = {}
        self._token: int | None = None
        self._mutex = threading.RLock()
        self._naming = threading.Lock()
        self._renewing = False

    def hold(self, run_id: str, epoch: int, claim: int) -> None:
        with self._mutex:
            self._claims[run_id, epoch] = claim
            self._keep_renewing()

    def claim(self, run_id: str, epoch: int | None) -> int | None:
        return self._claims.get((run_id, epoch or 0))

    def forget(self, run_id: str, epoch: int) -> int | None:
        with self._mutex:
            return self._claims.pop((run_id, epoch), None)

    def end(self, run_id: str, claim: int) -> None:
        """Spare others the wait. If this cannot be written, the lease lapses."""
        with suppress(StoreError):
            sql = "UPDATE trimtab_runs SET renewed_at = NULL WHERE id = %s AND claim = %s"
            self._server.query(sql, [run_id, claim], patient=False)

    def process_token(self) -> str:
        with self._naming:
            if self._token is None:
                token = new_claim()
                self._server.query(
                    "DELETE FROM trimtab_processes WHERE renewed_at < now() - interval '1 day'"
                )
                self._server.query(_ANNOUNCE, [token])
                self._token = token
            self._keep_renewing()
            return str(self._token)

    def is_alive(self, token: str) -> bool:
        if token == str(self._token):
            return True
        sql = f"SELECT 1 FROM trimtab_processes WHERE token = %s AND {LIVE}"
        return is_token(token) and bool(self._server.query(sql, [int(token)]))

    def _keep_renewing(self) -> None:
        with self._mutex:
            if not self._renewing:
                threading.Thread(target=self._renew, name="trimtab-leases", daemon=True).start()
                self._renewing = True

    def _renew(self) -> None:
        while True:
            time.sleep(RENEW_SECONDS)
            with self._mutex:
                claims = self._claims.copy()
                if not claims and self._token is None:
                    self._renewing = False
                    return
            with suppress(StoreError):  # Drivers learn of an outage from their own writes.
                if claims:
                    self._server.query(_RENEW, [[run_id for run_id, _ in claims], list(claims.values())])
                if self._token is not None:
                    self._server.query(_ANNOUNCE, [self._token])
