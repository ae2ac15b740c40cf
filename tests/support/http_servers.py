"""Stand-ins on loopback for a schema registry and an OAuth token endpoint."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class JsonServer:
    """Serves `respond(method, path, headers, body)`, which returns a status and JSON. `is_down` disconnects."""

    def __init__(self):
        self.is_down, server = False, self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if server.is_down:
                    return
                status, content = server.respond(self.command, urlsplit(self.path).path, self.headers, body)
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

            do_POST = do_GET

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def format_basic_auth(username, password):
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()


class SchemaRegistryServer(JsonServer):
    """The part of Confluent's REST API that its serializers use. It checks no compatibility."""

    def __init__(self, authorization=None):
        super().__init__()
        self.is_read_only = False
        self.schemas, self.subjects = [], {}  # a schema's id is its index plus 1; a subject is a list of ids
        self._authorization, self._lock = authorization, threading.Lock()

    def respond(self, method, path, headers, body):
        if self._authorization and headers["Authorization"] != self._authorization:
            return 401, {"error_code": 401, "message": "Unauthorized"}
        with self._lock:
            match [method, *map(unquote, path.strip("/").split("/"))]:
                case ["GET", "subjects"]:
                    return 200, list(self.subjects)
                case ["GET", "schemas", "ids", schema_id] if 0 < int(schema_id) <= len(self.schemas):
                    return 200, self.schemas[int(schema_id) - 1]
                case ["GET", "schemas", "ids", _]:
                    return 404, {"error_code": 40403, "message": "Schema not found"}
                case ["GET", "subjects", subject, "versions", version] if subject in self.subjects:
                    schema_ids = self.subjects[subject]
                    return self._describe(subject, schema_ids[-1 if version == "latest" else int(version) - 1])
                case ["POST", "subjects", _, "versions"] if self.is_read_only:
                    return 403, {"error_code": 40301, "message": "User is denied operation Write"}
                case ["POST", "subjects", subject, *action]:
                    schema = json.loads(body)
                    if action and schema not in self.schemas:
                        self.schemas.append(schema)
                    schema_id = self.schemas.index(schema) + 1 if schema in self.schemas else None
                    if action and schema_id not in self.subjects.setdefault(subject, []):
                        self.subjects[subject].append(schema_id)
                    if schema_id in self.subjects.get(subject, ()):
                        return self._describe(subject, schema_id)
        return 404, {"error_code": 40401, "message": "Subject not found"}

    def _describe(self, subject, schema_id):
        version = self.subjects[subject].index(schema_id) + 1
        return 200, self.schemas[schema_id - 1] | {"subject": subject, "id": schema_id, "version": version}


class TokenServer(JsonServer):
    """Issues unsigned JWTs for the client credentials grant, which Kafka's default validator accepts."""

    def __init__(self, client_id, client_secret, lifetime):
        super().__init__()
        self.lifetime, self.expiry_times = lifetime, []
        self._client_id, self._authorization = client_id, format_basic_auth(client_id, client_secret)

    def respond(self, method, path, headers, body):
        form = parse_qs(body.decode())
        if headers["Authorization"] != self._authorization or form["grant_type"] != ["client_credentials"]:
            return 401, {"error": "invalid_client"}
        token = self.issue_token(form.get("scope", [""])[0])
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}

    def issue_token(self, scope):
        self.expiry_times.append(time.time() + self.lifetime)
        claims = {"sub": self._client_id, "iat": time.time(), "exp": self.expiry_times[-1], "scope": scope}
        parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=") for part in ({"alg": "none"}, claims)]
        return b".".join([*parts, b""]).decode()
