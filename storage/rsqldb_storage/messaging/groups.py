from typing import Any


class Groups:
    def __init__(self, store: Any) -> None: ...
