"""A stand-in for W&B's server, on loopback. It answers what W&B's real client asks, and keeps what that sends.

Its answers are modelled on the client's queries, so it shows what we send and not what the service makes of it.
"""

import gzip
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789" * 4  # made up
DEFAULT_ENTITY = "default-team"


@dataclass
class Run:
    details: dict = field(default_factory=dict)  # displayName, groupName, sweep and so on
    summary: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    exit_code: int | None = None

    @property
    def config(self):
        return {key: entry["value"] for key, entry in json.loads(self.details["config"]).items()}

    def column(self, key):
        return {row["trainer/global_step"]: row[key] for row in self.history if key in row}


class StandIn(ThreadingHTTPServer):
    """`runs` is keyed by `entity/project/id`. An agent is given `sweep`, and then each of `trials` in turn."""

    daemon_threads = True

    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.home = home
        self.runs = {}
        self.artifacts = []
        #: Every request as it came: its address, headers and body.
        self.received = []
        self.sweep = {}
        self.trials = {}
        #: While this file exists, the server is down.
        self.outage = home / "outage"
        (home / "netrc").write_text(f"machine 127.0.0.1:{self.server_port} login user password {KEY}\n")

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def variables(self):
        """Those of a user who is logged in here. They leave W&B no other place to ask."""
        return {
            "HOME": str(self.home),
            "NETRC": str(self.home / "netrc"),
            **{f"WANDB_{kind}_DIR": str(self.home) for kind in ("CONFIG", "CACHE", "DATA")},
            "WANDB_BASE_URL": self.url,
            "WANDB_MODE": "online",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB__DISABLE_STATS": "true",
            "WANDB__DISABLE_META": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": self.url,
            "no_proxy": "127.0.0.1",
        }

    def answer(self, operation, given):
        match operation:
            case "Viewer":
                return {"viewer": {"id": "1", "entity": DEFAULT_ENTITY, "username": "user"}}
            case "UpsertBucket":
                return {"upsertBucket": {"bucket": self._update_run(given), "inserted": True}}
            case "RunResumeStatus":
                return {"model": {"bucket": self._run_to_resume(given)}}
            case "CreateRunFiles":
                files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in given["files"]]
                return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":  # as if its files were known already
                self.artifacts.append(given["input"]["artifactCollectionName"])
                return {
                    "createArtifact": {"artifact": {"id": "1", "state": "COMMITTED", "artifactSequence": {}}}
                }
            case "SweepWithRuns":
                return {"project": {"sweep": {"config": json.dumps(self.sweep), "runs": {"edges": []}}}}
            case "CreateAgent":
                return {"createAgent": {"agent": {"id": "1"}}}
            case "Heartbeat":
                is_busy = json.loads(given["runState"])
                return {"agentHeartbeat": {"commands": json.dumps([] if is_busy else self._next_trial())}}
        return {}

    def _update_run(self, given):
        place = given.get("id") or _place(given)
        run = self.runs.setdefault(place, Run())
        run.details |= {key: value for key, value in given.items() if value}
        entity, project, name = place.split("/")
        return {"id": place, "name": name, "project": {"name": project, "entity": {"name": entity}}}

    def _run_to_resume(self, given):
        if (run := self.runs.get(_place(given))) is None:
            return None
        return {
            "id": _place(given),
            "name": given["name"],
            "config": run.details["config"],
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "logLineCount": 0,
            "wandbConfig": '{"t": 1}',
        }

    def _next_trial(self):
        if not self.trials:
            return []
        run_id = next(iter(self.trials))
        values = {name: {"value": value} for name, value in self.trials.pop(run_id).items()}
        return [{"type": "run", "run_id": run_id, "program": self.sweep["program"], "args": values}]

    def take_lines(self, place, body):
        run = self.runs[place]
        files = body.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            run.history[history["offset"] :] = map(json.loads, history["content"])
        if summary := files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if body.get("complete"):
            run.exit_code = body.get("exitcode")


def _place(given):
    return f"{given.get('entity') or DEFAULT_ENTITY}/{given['project']}/{given['name']}"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.outage.exists():
            self.send_error(503)
            return
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.received.append(f"{self.path}\n{self.headers}".encode() + body)
        reply = {}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            reply = {"data": self.server.answer(operation, request.get("variables") or {})}
        elif stream := re.fullmatch(r"/files/(.+)/file_stream", self.path):
            self.server.take_lines(stream[1], json.loads(body))
        text = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass
