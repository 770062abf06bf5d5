"""The inspector's pages and its one form handler."""

import hashlib
import os
import secrets
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, get_args
from urllib.parse import parse_qsl, urlencode

import jinja2
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from trimtab.core.errors import ConfigurationError, RunError, StoreError, TrimtabError, UnknownRunError
from trimtab.runs.agent import Agent, by_name, parts
from trimtab.runs.definition import Definition
from trimtab.runs.journal import Snapshot, lineage
from trimtab.runs.machine.log import Outcome
from trimtab.runs.machine.standing import Status
from trimtab.runs.store import RunStore
from trimtab.runs.timeline import call_status
from trimtab.schema.jsontext import InvalidValue
from trimtab.ui import forms, text, turns
from trimtab.ui.gate import Gate
from trimtab.ui.logs import Logs, Shown
from trimtab.ui.stalls import Stalls

T = TypeVar("T")
RUNS_A_PAGE = 50
INBOX_RUNS_A_PAGE = 20
ENTRIES_A_PAGE = 200
PREVIEW_LENGTH = 4000
LINES_A_PAGE = 5000
_READ_ONLY_SECONDS = 2
_MOST_COUNTED = 99
_FORM_BYTES = 8 << 20  # The longest result, percent-encoded, fits.
_HERE = Path(__file__).parent
_STATUSES = {UnknownRunError: 404, RunError: 409, ConfigurationError: 400, InvalidValue: 400}


class Inspector:
    """The pages of one store. `problems` are those of the worker that drives the runs of `agents`."""

    def __init__(
        self, store: RunStore, agents: Sequence[Agent[Any]], problems: Mapping[str, str], user: str
    ) -> None:
        self._store = store
        self._agents = {name: parts(agent)[0] for name, agent in by_name(agents).items()}
        self._stalls = Stalls(store, self._agents, problems)
        self._user = user
        self._logs = Logs(store.backend)
        self._base = "/" + secrets.token_hex(12)  # Random, for the reason that `gate` gives.
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_HERE / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.filters.update(text.FILTERS, bars=turns.bars, call_status=call_status)
        self._templates.globals.update(
            url=self._url,
            agents=self._agents,
            problems=problems,
            logs=self._logs,
            questions=forms.questions,
            seal=forms.seal,
            resume_command=self._resume_command,
            now=time.time,
            limit=PREVIEW_LENGTH,
        )

    def app(self) -> Gate:
        routes = [
            Route("/", self._runs),
            Route("/inbox", self._inbox),
            Route("/run", self._run),
            Route("/entry", self._entry),
            Route("/turn", self._turn),
            Route("/conversation", self._conversation),
            Route("/decide", self._decide, methods=["POST"]),
            Mount("/static", StaticFiles(directory=_HERE / "static")),
        ]
        handlers = dict.fromkeys([TrimtabError, HTTPException], self._error)
        pages = Starlette(routes=[Mount(self._base, routes=routes)], exception_handlers=handlers)
        return Gate(pages, self._base)

    def _url(self, page: str = "", **query: object) -> str:
        """Run ids go in the query, as browsers and servers tidy slashes and dots out of a path."""
        given = urlencode({name: value for name, value in query.items() if value not in (None, "")})
        return f"{self._base}/{page}" + (f"?{given}" if given else "")

    def _resume_command(self, run_id: str) -> str:
        options = ["--store", self._store.backend.location, *(["--"] if run_id.startswith("-") else [])]
        return shlex.join(["trimtab", "runs", "resume", *options, "MODULE:AGENT", run_id])

    def _page(self, request: Request, name: str, **values: Any) -> Response:
        needy = [*self._stalls.runs(), *self._store.list(waiting=True, limit=_MOST_COUNTED + 1)]
        waiting = list({info.id: info for info in needy}.values())
        done = forms.DONE.get(request.query_params.get("did", ""))
        page = self._templates.get_template(f"{name}.html").render(
            page=name,
            waiting=waiting,
            count=f"{_MOST_COUNTED}+" if len(waiting) > _MOST_COUNTED else len(waiting),
            location=self._store.backend.location,
            user=self._user,
            done=done,
            decided=done and self._store.backend.info(request.query_params.get("to", "")),
            **values,
        )
        tag = f'"{hashlib.sha256(page.encode()).hexdigest()[:32]}"'
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304)
        headers = {"etag": tag}
        if done:
            # With no script, a second click would land on the next call's button. So the page that follows a
            # decision takes no input, and soon gives way to one that does.
            plain = request.url.remove_query_params(["did", "to"])
            headers["refresh"] = f"{_READ_ONLY_SECONDS}; url={plain.path}?{plain.query}"
        return HTMLResponse(page, headers=headers)

    def _error(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            status, why = error.status_code, error.detail
        else:
            status, why = (
                next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500),
                str(error),
            )
        # It reads nothing from the store, which may be what failed.
        return HTMLResponse(self._templates.get_template("error.html").render(why=why), status)

    def _runs(self, request: Request) -> Response:
        names = ("prefix", "agent", "label", "status", "map", "reason")
        chosen = {name: request.query_params.get(name, "") for name in names}
        filters: dict[str, Any] = {name: chosen[name] or None for name in ("prefix", "map", "reason")}
        filters["outcome" if chosen["status"] in get_args(Outcome) else "status"] = chosen["status"] or None
        label, _, value = chosen["label"].partition("=")
        filters |= {"agent_has": chosen["agent"].strip() or None, "labels": {label: value} if label else None}
        self._stalls.discover()
        runs, pager = _paged(request, RUNS_A_PAGE, self._store.overview, **filters)
        map = self._store.map(chosen["map"]) if chosen["map"] else None
        location = self._store.backend.location
        return self._page(
            request,
            "runs",
            map=map,
            failures=[(each, self._why_ended(each.example)) for each in map.failures] if map else [],
            is_missing=os.path.isabs(location) and not os.path.exists(location),
            quoted=shlex.quote(location),
            runs=runs,
            chosen=chosen,
            statuses=get_args(Status),
            outcomes=get_args(Outcome),
            **pager,
        )

    def _why_ended(self, run_id: str) -> str:
        shown, problem = self._try_load(run_id)
        return str(shown.run.error or "") if shown else problem

    def _try_load(self, run_id: str) -> tuple[Shown | None, str]:
        """A run, or why it cannot be read. In a list, one damaged run must not hide the others."""
        try:
            return self._logs.load(run_id), ""
        except (StoreError, UnknownRunError) as error:
            return None, str(error)

    def _inbox(self, request: Request) -> Response:
        self._stalls.discover()
        found, pager = _paged(request, INBOX_RUNS_A_PAGE, self._store.list, waiting=True)
        stalled = (
            {} if pager["start"] else {info.id: info for info in self._stalls.runs()[:INBOX_RUNS_A_PAGE]}
        )
        listed = sorted(
            ({info.id: info for info in found} | stalled).values(), key=lambda info: -info.created_at
        )
        items = [(info, *self._try_load(info.id)) for info in listed]
        return self._page(request, "inbox", items=items, stalled=stalled, **pager)

    def _run(self, request: Request) -> Response:
        shown = self._logs.load(request.query_params.get("id", ""))
        total = len(shown.entries)
        # A long run opens at its end, with room to grow. The page then asks for that same start, so
        # that no entry leaves while someone reads it.
        latest = 0 if total <= ENTRIES_A_PAGE // 2 else total - ENTRIES_A_PAGE // 4
        asked = _whole(request, "start")
        start = latest if asked is None or asked >= total else asked
        info = shown.info
        root = self._logs.load(lineage(self._store.backend, info.id)[-1]) if info.parent else shown
        return self._page(request, "run", shown=shown, root=root, start=start, step=ENTRIES_A_PAGE)

    def _entry(self, request: Request) -> Response:
        shown, index = self._logs.load(request.query_params.get("id", "")), _whole(request, "n") or 0
        if index >= len(shown.entries):
            raise HTTPException(404, f"Run {shown.info.id!r} has no entry {index}.")
        return self._page(request, "entry", shown=shown, index=index, limit=None)

    def _turn(self, request: Request) -> Response:
        shown, turn = self._logs.load(request.query_params.get("id", "")), _whole(request, "n") or 0
        plan, doubt = self._logs.request(shown, turn)
        if "raw" in request.query_params:
            return Response(plan.content, media_type="text/plain")
        lines = turns.lines_of(plan)
        before = turns.lines_of(self._logs.request(shown, turn - 1)[0]) if turn > 1 else lines
        return self._page(
            request,
            "turn",
            shown=shown,
            turn=turn,
            plan=plan,
            doubt=doubt,
            lines=[("same", line) for line in lines],
            changes=turns.difference(before, lines),
            most=LINES_A_PAGE,
        )

    def _conversation(self, request: Request) -> Response:
        id = request.query_params.get("id", "")
        found, pager = _paged(request, INBOX_RUNS_A_PAGE, self._store.list, conversation=id)
        if not found:
            raise HTTPException(404, f"There is no conversation {id!r}, or none that goes back so far.")
        chain = [self._logs.load(info.id) for info in reversed(found)]
        return self._page(request, "conversation", id=id, chain=chain, **pager)

    async def _decide(self, request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > _FORM_BYTES:
                raise HTTPException(413, f"The form is over the limit of {_FORM_BYTES:,} bytes. Shorten it.")
        form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        notice = {"to": await run_in_threadpool(self._record, form), "did": form["action"]}
        back = notice["to"] if form["action"] == "fork" else form.get("back")
        return RedirectResponse(self._url("run" if back else "inbox", id=back, **notice), 303)

    def _record(self, form: dict[str, str]) -> str:
        """Returns the id of the run that now has work."""
        store = self._store.backend
        family = [Snapshot.load(store, id) for id in reversed(lineage(store, form.get("run", "")))]
        agent: Definition | None = self._agents.get(family[0].state.created.agent)
        for parent, child in pairwise(family):
            tool = next((call.tool for call in parent.state.calls.values() if call.child == child.id), "")
            agent = agent and agent.subagent(tool)
        if len(family) > 1 and form.get("action") in ("resume", "fork"):
            raise ConfigurationError(f"That run is a sub-agent's. Use its parent, {family[0].id!r}.")
        run_id = forms.decide(family[-1], agent, form, self._user) or family[0].id
        self._stalls.watch(run_id)
        return run_id


def _paged(
    request: Request, step: int, find: Callable[..., Sequence[T]], **filters: Any
) -> tuple[Sequence[T], dict[str, int]]:
    """The rows of the page that is asked for, and the values that its pager needs."""
    start = _whole(request, "start") or 0
    found = find(limit=step + 1, offset=start, **filters)
    return found[:step], {"start": start, "step": step, "more": len(found) > step}


def _whole(request: Request, name: str) -> int | None:
    value = request.query_params.get(name)
    if value is not None and not (value.isdecimal() and len(value) < 16):
        raise HTTPException(400, f"{name}={value!r} is not valid. Use a whole number, from 0.")
    return None if value is None else int(value)
