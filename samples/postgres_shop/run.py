"""Starts PostgreSQL and a webhook's receiver, runs shop.sql, and plays a shop's customers.

usage: python run.py [ORDERS]
"""

import json
import os
import random
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

import rsqldb  # noqa: E402
from tools.databases import Postgres  # noqa: E402

REVENUE = "SELECT name, SUM(quantity * price) FROM orders JOIN products p ON p.id = product_id GROUP BY name"

overdue = set()


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_overdue = alert["_op"] == "+I"
        print(f"webhook: order {alert['order_id']} {'is unpaid' if is_overdue else 'has been paid'}", flush=True)
        (overdue.add if is_overdue else overdue.discard)(alert["order_id"])
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def show_revenue(shop, label="revenue", sql="SELECT product, revenue FROM revenue"):
    rows = sorted(shop.execute(sql))
    print(f"{label}:", ", ".join(f"{product} {amount}" for product, amount in rows), flush=True)


def play_customers(shop, orders):
    """Every third pays only after a reminder."""
    choose, late = random.Random(1), set()
    for number in range(1, orders + 1):
        order = "INSERT INTO orders (product_id, quantity, is_paid) VALUES (%s, %s, %s)"
        shop.execute(order, [choose.randint(1, 3), choose.randint(1, 4), number % 3 != 0])
        late |= {number} if number % 3 == 0 else set()
        time.sleep(0.5)
        show_revenue(shop)
    while overdue != late:
        time.sleep(0.1)
    shop.execute("UPDATE orders SET is_paid = true WHERE NOT is_paid")
    while overdue:
        time.sleep(0.1)


def main(orders):
    with Postgres() as server, HTTPServer(("127.0.0.1", 0), Webhook) as receiver, tempfile.TemporaryDirectory() as data:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        database, os.environ["SHOP_PASSWORD"] = server.create_database(), server.password
        print(f"psql postgresql://{server.user}:{server.password}@127.0.0.1:{server.port}/{database}", flush=True)
        webhook = f"http://127.0.0.1:{receiver.server_port}/unpaid"
        variables = {"port": server.port, "database": database, "user": server.user, "webhook": webhook}
        with server.connect(database) as shop, rsqldb.connect(data) as db:
            shop.execute((HERE / "schema.sql").read_text())
            db.execute((HERE / "shop.sql").read_text(), variables)
            play_customers(shop, orders)
            db.query("SELECT COUNT(*) FROM orders")  # A query waits for all that PostgreSQL has committed.
            db.close()
            show_revenue(shop)
            show_revenue(shop, "computed by PostgreSQL", REVENUE)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
