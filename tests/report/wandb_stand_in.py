"""Just enough of a W&B server for the real client, and a reader for the file that the client writes."""

import gzip
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def read_records(file):
    """A .wandb file is a LevelDB log: blocks of fragments, each with a checksum, a length and its place in a record."""
    content, position, pending, records = file.read_bytes(), HEADER, b"", []
    while position < len(content):
        if -position % BLOCK < HEADER:
            position += -position % BLOCK
        _, length, place = struct.unpack_from("<IHB", content, position)
        pending += content[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if place in (1, 4):  # whole, or last
            records.append(Record.FromString(pending))
            pending = b""
    return records


def fields(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class StandIn(ThreadingHTTPServer):
    """`state` is "up", "refusing" (401), "failing" (503) or "silent" (takes requests and never answers)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.state, self.closed = "up", threading.Event()
        self.received, self.runs, self.history = [], [], []
        self.preempting, self.exit_code = False, None

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            update = json.loads(body)
            self.preempting |= bool(update.get("preempting"))
            self.exit_code = update.get("exitcode", self.exit_code)
            chunk = update.get("files", {}).get("wandb-history.jsonl", {"offset": 0, "content": []})
            self.history[chunk["offset"] : chunk["offset"] + len(chunk["content"])] = chunk["content"]
        if path != "/graphql":
            return {}
        request = json.loads(body)
        query, variables = request["query"], request.get("variables") or {}
        if "upsertBucket" in query:
            self.runs.append(variables.get("name"))
            project = {"name": "dreamfleet", "entity": {"name": "team"}}
            return {"data": {"upsertBucket": {"bucket": {"id": "1", "name": self.runs[0], "project": project}}}}
        if "historyTail" in query and self.runs:
            run = {"name": self.runs[0], "historyLineCount": len(self.history), "logLineCount": 0, "eventsLineCount": 0}
            run |= {"historyTail": json.dumps(self.history[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
            return {"data": {"model": {"bucket": run | {"config": "{}", "wandbConfig": '{"t": 1}'}}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload/{name}"} for name in variables["files"]]
            return {"data": {"createRunFiles": {"uploadHeaders": [], "files": files}}}
        return {"data": {"viewer": {"id": "1", "entity": "team", "username": "member", "flags": "{}"}}}

    def handle_error(self, request, client_address):
        """The client is cut off in mid-request on purpose."""


class Request(BaseHTTPRequestHandler):
    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received.append((self.path, body))
        if (state := self.server.state) == "silent":
            self.server.closed.wait()
            return
        content = json.dumps(self.server.answer(self.path, body) if state == "up" else {}).encode()
        self.send_response({"up": 200, "refusing": 401, "failing": 503}[state])
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = serve

    def log_message(self, *arguments):
        pass
