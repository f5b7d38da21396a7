"""The shared routes, over a stand-in for an engine. They need what a server brings: FastAPI."""

import asyncio
import json
import logging
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi import FastAPI, Request
from prometheus_client import REGISTRY

from weight_loader.engines.serving.routes import Endpoints

ROOT = "/v1/weight_loader"


class Engine:
    model_names = ("base",)

    def __init__(self):
        self.checkpoint, self.adapters, self.failing, self.is_paused = None, {}, set(), False
        self.entered, self.may_end = asyncio.Event(), asyncio.Event()

    async def call(self, step, argument=None):
        if step in self.failing:
            return [{"error": "DeviceError", "message": "no room"}]
        if step in ("stage", "update.begin"):
            self.staged = argument
        elif step == "commit":
            self.adapters = {name: strength for name, _, strength in self.staged}
        elif step == "update.commit":
            self.checkpoint = self.staged[0]
        return [{"result": (self.checkpoint, self.adapters) if step == "state" else (0, 7)}]

    async def check(self, may_be_paused):
        assert may_be_paused or not self.is_paused

    async def pause(self):
        self.is_paused = True

    async def resume(self):
        self.is_paused = False

    def is_idle(self):
        return True

    def close(self):
        pass

    def open(self, failure):
        pass

    async def complete(self, request: Request):
        if (body := await request.json()).get("long"):
            self.entered.set()
            await self.may_end.wait()
        assert not self.is_paused
        return {"model": body["model"], "checkpoint": self.checkpoint}


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for path in ("steps/1", "steps/é\r\nSet-Cookie: a", "steps/.partial", "outside", "adapters"):
        (tmp_path / path).mkdir(parents=True)
    (tmp_path / "steps/away").symlink_to(tmp_path / "outside")
    (tmp_path / "steps/notes.txt").touch()
    for name in ("sql", "chat"):
        (tmp_path / f"adapters/{name}.safetensors").touch()
    monkeypatch.setenv("WEIGHT_LOADER_CHECKPOINTS", str(tmp_path / "steps"))
    monkeypatch.setenv("WEIGHT_LOADER_ADAPTERS", str(tmp_path / "adapters"))


@pytest.fixture
def anyio_backend():
    return "asyncio"


pytestmark = pytest.mark.anyio


@asynccontextmanager
async def serving():
    app, routes, engine = FastAPI(), Endpoints(), Engine()
    app.add_api_route("/v1/completions", engine.complete, methods=["POST"])
    routes.attach(app)
    await routes.start(engine, logging.getLogger(__name__))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        yield engine, http


def ask(http, model="base", **more):
    return http.post("/v1/completions", json={"model": model} | more)


def put(http, name, query=""):
    return http.put(f"{ROOT}/checkpoint{query}", json={"name": name})


def count(kind, outcome):
    labels = {"kind": kind, "outcome": outcome}
    return REGISTRY.get_sample_value("weight_loader_changes_total", labels)


async def test_only_a_name_in_the_folder_is_taken(tmp_path):
    async with serving() as (engine, http):
        listing = (await http.get(f"{ROOT}/checkpoints")).json()
        assert listing == {"checkpoints": ["1", "é\r\nSet-Cookie: a"], "active": None}
        for name in ("../outside", "..", ".", "", "away", ".partial", "notes.txt", str(tmp_path)):
            assert (await put(http, name)).status_code == 404
        for body in (b"{", b"[]", b'{"name": 1}', b'{"name": "1", "partial": true}'):
            assert (await http.put(f"{ROOT}/checkpoint", content=body)).status_code == 400
        for timeout in ("-1", "nan", "soon"):
            assert (await put(http, "1", f"?timeout={timeout}")).status_code == 400
        assert engine.checkpoint is None

        await put(http, name := listing["checkpoints"][1])
        header = (await ask(http)).headers["X-Weight-Loader"]
        assert header.isascii() and header.isprintable()
        assert json.loads(header) == {"checkpoint": name, "adapters": {}}


async def test_each_variable_turns_on_its_own_routes(monkeypatch):
    monkeypatch.delenv("WEIGHT_LOADER_CHECKPOINTS")
    async with serving() as (engine, http):
        assert (await put(http, "1")).status_code == 404 and engine.checkpoint is None
        assert (await http.get(f"{ROOT}/adapters")).status_code == 200


async def test_an_adapters_name_is_served_only_while_it_alone_is_active():
    async with serving() as (_, http):
        for mix, status in (({}, 409), ({"chat": 1}, 409), ({"sql": 1, "chat": 1}, 409)):
            await http.put(f"{ROOT}/active", json=mix)
            assert (await ask(http, "sql")).status_code == status
            assert json.loads((await ask(http)).headers["X-Weight-Loader"])["adapters"] == mix
        await http.put(f"{ROOT}/active", json={"sql": 0.5})
        assert (await ask(http, "sql")).json()["model"] == "base"
        assert (await ask(http, "other")).json()["model"] == "other"  # the engine's to refuse
        gauge = "weight_loader_active_adapter"
        assert REGISTRY.get_sample_value(gauge, {"name": "sql"}) == 0.5
        assert REGISTRY.get_sample_value(gauge, {"name": "chat"}) is None


async def test_a_long_request_times_a_change_out_or_is_waited_for():
    async with serving() as (engine, http):
        before = count("update", "timed_out"), count("swap", "timed_out")
        long = asyncio.ensure_future(ask(http, long=True))
        await engine.entered.wait()
        assert (await put(http, "1", "?timeout=0.01")).status_code == 503
        assert (await http.put(f"{ROOT}/active?timeout=0", json={"sql": 1})).status_code == 503
        assert (count("update", "timed_out") - 1, count("swap", "timed_out") - 1) == before
        assert (await ask(http)).json()["checkpoint"] is None and not engine.adapters

        change = asyncio.ensure_future(put(http, "1"))
        assert not (await asyncio.wait([change], timeout=0.1))[0]
        engine.may_end.set()
        assert (await long).json()["checkpoint"] is None
        assert (await change).json() == {"active": "1"}


async def test_a_mixture_fails_every_request_until_an_update_succeeds():
    async with serving() as (engine, http):
        engine.failing = {"update.commit"}
        assert (await put(http, "1")).status_code == 500
        assert (await ask(http)).status_code == 200
        engine.failing.add("update.revert")
        assert (await put(http, "1")).status_code == 500
        reply = await ask(http)
        assert reply.status_code == 503 and "no room" in reply.json()["error"]["message"]
        assert (await http.put(f"{ROOT}/active", json={})).status_code == 409
        engine.failing = set()
        await put(http, "1")
        assert (await ask(http)).json()["checkpoint"] == "1"
