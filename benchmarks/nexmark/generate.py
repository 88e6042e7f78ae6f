#!/usr/bin/env python3
"""Write a seeded Nexmark data set as JSON Lines: person.jsonl, auction.jsonl, bid.jsonl, side.jsonl.

Follows the published Nexmark model: 1 person : 3 auctions : 46 bids, 10,000 events per second
of event time, hot auctions, sellers, bidders and channels, log-uniform prices. Standard library only.

usage: generate.py OUT_DIR EVENTS [SEED]
"""

import json
import random
import string
import sys
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path

START = datetime(2025, 3, 1, 7, 59, 0)
EVENTS_PER_MS = 10
FIRST_ID = 1000
STATES = ["AZ", "CA", "ID", "OR", "WA", "WY"]
CITIES = ["Phoenix", "Los Angeles", "Boise", "Portland", "Bend", "Redmond", "Seattle", "Cheyenne"]
HOT_CHANNELS = ["Google", "Facebook", "Baidu", "Apple"]


@lru_cache(maxsize=4096)
def stamp(ms: int) -> str:
    return (START + timedelta(milliseconds=ms)).isoformat(" ", "milliseconds")


def generate(out: Path, events: int, seed: int) -> None:
    rng = random.Random(seed)
    below = rng.randrange
    letters = "".join(rng.choices(string.ascii_lowercase, k=1 << 20))

    def text(size: int) -> str:
        at = below(len(letters) - 1000)
        return letters[at : at + size]

    def padding(size: int) -> str:
        return text(size * 4 // 5 + below(size * 2 // 5))

    def price() -> int:
        return round(10 ** (rng.random() * 6) * 100)

    def url() -> str:
        return f"https://www.example.com/{text(5)}/{text(5)}/{text(5)}/item.htm?query=1"

    def someone(newest: int, hot_offset: int) -> int:
        if below(4):
            return FIRST_ID + newest // 100 * 100 + hot_offset
        return FIRST_ID + below(max(newest - 1000, 0), newest + 10)

    hot = [(name, url()) for name in HOT_CHANNELS]
    cold = [(f"channel-{i}", url() + (f"&channel_id={i}" if below(10) else "")) for i in range(10_000)]
    out.mkdir(parents=True, exist_ok=True)
    files = {name: (out / f"{name}.jsonl").open("w") for name in ("person", "auction", "bid", "side")}
    encode = json.JSONEncoder(separators=(",", ":")).encode
    for key in range(10_000):
        print(encode({"key": key, "value": str(key)}), file=files["side"])
    for event in range(events):
        epoch, slot = divmod(event, 50)
        ms = event // EVENTS_PER_MS
        if slot == 0:
            table, row = (
                "person",
                {
                    "id": FIRST_ID + epoch,
                    "name": f"{text(5)} {text(7)}",
                    "emailAddress": f"{text(7)}@example.com",
                    "creditCard": f"{below(10**16):016d}",
                    "city": rng.choice(CITIES),
                    "state": rng.choice(STATES),
                    "dateTime": stamp(ms),
                    "extra": padding(130),
                },
            )
        elif slot < 4:
            opening = price()
            table, row = (
                "auction",
                {
                    "id": FIRST_ID + epoch * 3 + slot - 1,
                    "itemName": text(12),
                    "description": text(50),
                    "initialBid": opening,
                    "reserve": opening + price(),
                    "dateTime": stamp(ms),
                    "expires": stamp(ms + 1 + below(333)),
                    "seller": someone(epoch, 0),
                    "category": 10 + below(5),
                    "extra": padding(390),
                },
            )
        else:
            newest = epoch * 3 + 2
            auction = newest // 100 * 100 if below(2) else below(max(newest - 100, 0), newest + 11)
            channel, link = rng.choice(hot) if below(2) else rng.choice(cold)
            table, row = (
                "bid",
                {
                    "auction": FIRST_ID + auction,
                    "bidder": someone(epoch, 1),
                    "price": price(),
                    "channel": channel,
                    "url": link,
                    "dateTime": stamp(ms),
                    "extra": padding(68),
                },
            )
        print(encode(row), file=files[table])
    for file in files.values():
        file.close()


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    generate(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) == 4 else 1)
