"""A web application with a job inside. Run it in this folder with `uvicorn app:app`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

import rsqldb


class Visit(BaseModel):
    page: str
    referrer: str | None = None


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """The job runs for as long as the application does, and goes on from its state at the next start."""
    with rsqldb.connect(os.environ.get("TRAFFIC_DATA", "data")) as app.state.db:
        app.state.db.execute(Path(__file__).with_name("traffic.sql").read_text("utf-8"))
        yield


app = FastAPI(lifespan=lifespan)


# These are not async, so FastAPI runs them on threads, and waiting for the disk holds no other request up.
@app.post("/visits", status_code=202)
def add_visit(visit: Visit) -> None:
    app.state.db.produce("visits", [visit.model_dump()])


@app.get("/traffic")
def traffic() -> list[dict[str, Any]]:
    return [dict(row) for row in app.state.db.query("SELECT * FROM traffic ORDER BY visits DESC, site LIMIT 10")]
