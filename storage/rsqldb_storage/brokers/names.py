"""The names of our topics and groups on a broker. Stored jobs depend on these names, so they can never change."""

import hashlib
import re

from rsqldb_storage.brokers.broker import BrokerKind
from rsqldb_storage.errors import SettingError

OWN_PREFIX = "rsqldb-sys-"
DEFAULT_NAMESPACE = "default"


def check_namespace(namespace: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_]{1,32}", namespace):
        raise SettingError(f"a namespace is 1 to 32 letters, digits and underscores, not '{namespace}'")
    return namespace


def topic_name(kind: BrokerKind, namespace: str, topic: str) -> str:
    """A user's topic keeps its name."""
    if topic.startswith("sys."):
        return f"{OWN_PREFIX}{namespace}-{_plain(topic.removeprefix('sys.'))}"
    check_topic_name(kind, topic)
    return topic


def is_possible(kind: BrokerKind, topic: str) -> bool:
    return topic.startswith("sys.") or (OWN_PREFIX not in topic and bool(re.fullmatch(kind.topic_pattern, topic)))


def check_topic_name(kind: BrokerKind, topic: str) -> None:
    if OWN_PREFIX in topic:
        raise SettingError(f"{topic}: topics with {OWN_PREFIX} in their names belong to the database")
    if not re.fullmatch(kind.topic_pattern, topic):
        raise SettingError(f"{kind.title} allows no topic named '{topic}': a name must match {kind.topic_pattern}")


def group_name(kind: BrokerKind, group: str) -> str:
    return group if re.fullmatch(kind.group_pattern, group) else _plain(group)


def _plain(name: str) -> str:
    """A name that is legal on every broker and still readable. A hash tells apart names that would come out alike."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]
    return f"{re.sub(r'[^A-Za-z0-9_]', '-', name)[:56]}-{digest}"
