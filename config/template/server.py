"""This is a model server. Put your model in `predict`, or use any other HTTP server."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def predict(payload):
    return {"text": payload["text"][::-1]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"healthy": True})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            self.answer(200, predict(json.loads(body)))
        except (KeyError, TypeError, ValueError) as error:
            self.answer(422, {"error": f"cannot use the payload: {error!r}"})

    def answer(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *_):
        pass


# Load the model before this line: the worker takes an answer on /health to mean "ready".
ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
