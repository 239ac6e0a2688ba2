"""A server that answers from the start, and switches to the executable once a worker has built it.

python server.py 8000
curl -d '[[1, 2, 3, 4]]' localhost:8000
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from torch import nn

import orchestrator

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 64), nn.GELU(), nn.Linear(64, 2)).eval()
fast = orchestrator.compile(model, on_miss="eager", dynamic={"input": {0: "batch"}})


class Handler(BaseHTTPRequestHandler):
    @torch.no_grad()
    def do_POST(self):
        rows = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        scores = fast(torch.tensor(rows, dtype=torch.float32))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"scores": scores.tolist(), "compiled": bool(fast.outcomes)}).encode())


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print(server.server_port, flush=True)
server.serve_forever()
