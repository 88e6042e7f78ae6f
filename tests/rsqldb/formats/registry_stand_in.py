"""A stand-in for Confluent's schema registry, which no package holds. It follows the reference of the REST API."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.requests = [], {}, []
        self.authorization = None
        self.failures = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def require_login(self, user_info):
        self.authorization = "Basic " + base64.b64encode(user_info.encode()).decode()

    def register(self, subject, schema, kind="AVRO", references=None):
        """The header of the schema's messages."""
        entry = {"schema": schema if isinstance(schema, str) else json.dumps(schema)}
        entry |= {} if kind == "AVRO" else {"schemaType": kind}
        entry |= {"references": references} if references else {}
        if entry not in self.schemas:
            self.schemas.append(entry)
        if entry not in self.subjects.setdefault(subject, []):
            self.subjects[subject].append(entry)
        return (self.schemas.index(entry) + 1).to_bytes(5)

    def answer(self, method, path, body):
        match method, [unquote(part) for part in urlsplit(path).path.split("/")[1:]]:
            case "GET", ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case "GET", ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case "GET", ["subjects", subject, "versions", version] if subject in self.subjects:
                return 200, {"subject": subject, "version": int(version), **self.subjects[subject][int(version) - 1]}
            case "POST", ["subjects", "frozen-value", "versions"]:
                return 409, {"error_code": 409, "message": "Schema being registered is incompatible"}
            case "POST", ["subjects", subject, "versions"]:
                header = self.register(subject, body["schema"], body.get("schemaType", "AVRO"), body.get("references"))
                return 200, {"id": int.from_bytes(header)}
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        registry.requests.append(self.path)
        if registry.failures:
            registry.failures -= 1
            status, reply = 500, {"error_code": 50001, "message": "Error in the backend data store"}
        elif self.headers.get("Authorization") != registry.authorization:
            status, reply = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            status, reply = registry.answer(self.command, self.path, body and json.loads(body))
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
