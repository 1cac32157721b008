"""Qdrant's REST routes in front of the client's local mode, with what a real server refuses.

The rules are those of Qdrant's documentation on strict mode and resource quotas.
"""

import asyncio
import json
import warnings

from aiohttp import web
from qdrant_client import QdrantClient, models

from llamamem.testing.server import LoopbackServer

API_KEY = "hunter2"
TAKES_SPACE = {"PUT", "PUT index", "PUT points"}


class Refusal(Exception):
    def __init__(self, status, reason):
        self.status, self.reason = status, reason


class QdrantStandIn(LoopbackServer):
    """Its strict mode always demands indexed filters, and a tenant in each read."""

    def __init__(self):
        super().__init__()
        self.settings = {"url": f"http://127.0.0.1:{self.server_port}", "api_key": API_KEY}
        self.local = QdrantClient(":memory:")
        self.version, self.is_at_quota, self.status, self.is_silent = "1.19.0", False, 200, False
        self.limits = {}
        # Each as (route, body).
        self.requests = []
        self._indexes = {}

    def counts(self):
        """The number of points in each collection."""
        names = sorted(it.name for it in self.local.get_collections().collections)
        return [self.local.count(name).count for name in names]

    async def respond(self, request):
        body = json.loads(await request.read() or "{}")
        _, name, *rest = [*request.path.split("/")[1:], ""]
        route = f"{request.method} {'/'.join(filter(None, rest))}".strip()
        self.requests.append((route, body))
        while self.is_silent:
            await asyncio.sleep(0.01)
        try:
            if self.status != 200 or request.headers.get("api-key") != API_KEY:
                raise Refusal(self.status if self.status != 200 else 401, "not now")
            if request.path == "/":
                return web.json_response({"title": "qdrant", "version": self.version})
            with warnings.catch_warnings(action="ignore"):
                result = self._answer(route, name, body) if name else self.local.get_collections()
        except Refusal as refusal:
            return web.json_response({"status": {"error": refusal.reason}}, status=refusal.status)
        text = json.dumps({"result": result}, default=lambda model: model.model_dump(mode="json"))
        return web.json_response(text=text)

    def _answer(self, route, name, body):
        local = self.local
        if route == "GET exists":
            return {"exists": local.collection_exists(name)}
        if self.is_at_quota and route in TAKES_SPACE:
            raise Refusal(507, "disk usage is over the quota")
        if route == "PUT":
            if local.collection_exists(name):
                raise Refusal(409, f"Collection `{name}` already exists!")
            given, self._indexes[name] = models.CreateCollection(**body), set()
            return local.create_collection(name, given.vectors, given.sparse_vectors)
        if not local.collection_exists(name):
            raise Refusal(404, f"Collection `{name}` doesn't exist!")
        self._check_strict_mode(route, name, body)
        match route:
            case "GET":
                return self._describe(name)
            case "DELETE":
                return local.delete_collection(name)
            case "PUT index":
                self._indexes[name].add(body["field_name"])
                return {"status": "completed"}
            case "PUT points":
                return local.upsert(name, models.PointsList(**body).points)
            case "POST points/delete":
                return local.delete(name, models.Filter(**body["filter"]))
            case "POST points/scroll":
                it = models.ScrollRequest(**body)
                points, offset = local.scroll(name, it.filter, it.limit, offset=it.offset)
                return {"points": points, "next_page_offset": offset}
            case "POST points/query":
                return local.query_batch_points(name, [models.QueryRequest(**body)])[0]
        raise Refusal(404, f"no route {route}")

    def _describe(self, name):
        info = self.local.get_collection(name).model_dump(mode="json")
        keyword = {"data_type": "keyword", "points": 0}
        info["payload_schema"] = dict.fromkeys(self._indexes[name], keyword)
        info["config"]["strict_mode_config"] = {"enabled": True, **self.limits}
        return info

    def _check_strict_mode(self, route, name, body):
        given = body.get("filter") or {}
        conditions = [it for part in ("must", "must_not", "should") for it in given.get(part) or ()]
        sizes = {
            "max_query_limit": body.get("limit", 0),
            "upsert_max_batchsize": len(body.get("points", ())),
            "condition_max_size": max([len(it.get("has_id", ())) for it in conditions], default=0),
        }
        for limit, size in sizes.items():
            if size > self.limits.get(limit, size):
                raise Refusal(400, f"Limit exceeded {size} > {self.limits[limit]} for {limit}")
        if unindexed := {it["key"] for it in conditions if "key" in it} - self._indexes[name]:
            raise Refusal(400, f"Index required but not found for {unindexed}")
        is_read = route in ("POST points/scroll", "POST points/query")
        if is_read and not any(it.get("key") == "tenant" for it in given.get("must") or ()):
            raise Refusal(400, "a tenant filter is required")
