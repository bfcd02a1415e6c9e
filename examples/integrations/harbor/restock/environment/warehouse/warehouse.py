import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

STOCK = {"bolts": 12, "nuts": 0, "washers": 0}
ORDERS = Path("/tmp/orders.txt")


class Warehouse(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(STOCK).encode())

    def do_POST(self):
        item = self.path.strip("/")
        STOCK[item] += 10
        with ORDERS.open("a") as orders:
            print(item, file=orders)
        self.do_GET()


server = HTTPServer(("", 8000), Warehouse)
ORDERS.touch()
server.serve_forever()
