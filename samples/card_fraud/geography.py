"""An aggregate for SQL."""

from dataclasses import dataclass, field
from itertools import combinations
from math import asin, cos, radians, sin, sqrt

EARTH_RADIUS_KM = 6371

Place = tuple[float, float]


@dataclass
class Spread:
    """The distance between the two places that lie furthest apart, in whole kilometres."""

    places: set[Place] = field(default_factory=set)

    def add(self, latitude: float, longitude: float) -> None:
        if abs(latitude) > 90 or abs(longitude) > 180:
            raise ValueError(f"{latitude}, {longitude} is no place on Earth")
        self.places.add((radians(latitude), radians(longitude)))

    def merge(self, other: "Spread") -> None:
        self.places |= other.places

    def result(self) -> int:
        return round(max((distance_km(*pair) for pair in combinations(self.places, 2)), default=0))


def distance_km(here: Place, there: Place) -> float:
    haversine = sin((there[0] - here[0]) / 2) ** 2 + cos(here[0]) * cos(there[0]) * sin((there[1] - here[1]) / 2) ** 2
    return 2 * EARTH_RADIUS_KM * asin(sqrt(haversine))
