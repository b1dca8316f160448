"""Fitting an outline with straight walls that meet at right angles. Points are complex numbers."""

import cmath
import math
from dataclasses import dataclass

import numpy as np
import shapely

from mmseg_diff.geo.outlines.edges import convert_to_coordinates

# Lengths are in pixels.
_WALL_TOLERANCE = 1.6  # Douglas-Peucker's tolerance, which divides an outline into walls.
_MIN_STEP = 2.0  # Parallel walls that are closer than this become one wall.
_MAX_WALL_SHIFT = 3.5  # A wall stays oblique if aligning it would move an end further.
_MAX_CORNER_SHIFT = 8.0


@dataclass
class _Wall:
    """A line of unit ``direction`` that fits the outline from ``start`` to ``end``.

    ``moment`` is the integral of the outline's points over the distance along the line, so the
    line through ``centre`` has equal areas on both sides.
    """

    direction: complex
    start: complex
    end: complex
    moment: complex
    length: float

    @property
    def centre(self) -> complex:
        return self.moment / self.length


def square_polygon(polygon: shapely.Polygon) -> shapely.Geometry:
    """Return a valid polygonal geometry whose walls follow the main axes of ``polygon``."""
    rings = [_get_points(ring) for ring in shapely.get_rings(polygon)]
    corners = [_find_corner_indices(points) for points in rings]
    axis = _estimate_axis(rings[0], corners[0])
    shell, *holes = (
        convert_to_coordinates(_square_ring(points / axis, indices) * axis)
        for points, indices in zip(rings, corners, strict=True)
    )
    squared = shapely.Polygon(shell, holes)
    if squared.is_valid:
        return squared
    return shapely.make_valid(squared, method="structure", keep_collapsed=False)


def _get_points(geometry: shapely.Geometry) -> np.ndarray:
    return shapely.get_coordinates(geometry).view(complex)[:, 0]


def _find_corner_indices(points: np.ndarray) -> np.ndarray:
    """Return the ascending indices of the corners of a closed ring, which may be fewer than 3."""
    vertices = points[:-1]
    first = int(np.abs(vertices - vertices.mean()).argmax())
    indices = (np.arange(len(points)) + first) % (len(points) - 1)
    # Simplification ignores Z and preserves it, so Z carries each vertex's index.
    line = shapely.linestrings(points[indices].real, points[indices].imag, indices)
    simplified = shapely.simplify(line, _WALL_TOLERANCE, preserve_topology=False)
    return np.unique(shapely.get_coordinates(simplified, include_z=True)[:, 2].astype(int))


def _estimate_axis(points: np.ndarray, corners: np.ndarray) -> complex:
    """Return the unit direction to which most of the outline is parallel or perpendicular."""
    if len(corners) < 4:
        rectangle = shapely.oriented_envelope(shapely.linestrings(convert_to_coordinates(points)))
        start, end = _get_points(rectangle).tolist()[:2]
        return (end - start) / abs(end - start)
    corner_points = points[corners]
    chords = np.roll(corner_points, -1) - corner_points
    weights, angles = np.abs(chords) ** 2, np.sign(chords) ** 4
    longest = weights.argsort()[-16:]
    candidates = angles[longest, None]
    is_aligned = (angles / candidates).real > 0.5  # within 15 degrees
    aligned_lengths = is_aligned @ np.abs(chords)
    weights *= is_aligned[aligned_lengths.argmax()]
    axis = complex(weights @ angles) ** 0.25
    axis /= abs(axis)
    # The chords end at extreme pixels. Refine with a least-squares fit to all points of each wall.
    scatter = 0j
    for run, chord in zip(_split_ring(points, corners), chords.tolist(), strict=True):
        if chord and math.cos(4 * cmath.phase(chord / axis)) > 0.5:
            segments, midpoints = _compute_segments(run)
            lengths = np.abs(segments)
            offsets = midpoints - lengths @ midpoints / lengths.sum()
            sign = math.copysign(1, ((chord / axis) ** 2).real)
            scatter += sign * lengths @ (offsets**2 + segments**2 / 12)
    return cmath.sqrt(scatter / abs(scatter)) if scatter else axis


def _compute_segments(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the vector and the midpoint of each segment between consecutive ``points``."""
    starts, ends = points[:-1], points[1:]
    return ends - starts, (starts + ends) / 2


def _split_ring(points: np.ndarray, corners: np.ndarray) -> list[np.ndarray]:
    vertices = points[:-1]
    repeated = np.concatenate([vertices, points])
    stops = [*corners[1:], corners[0] + len(points) - 1]
    return [repeated[start : stop + 1] for start, stop in zip(corners, stops, strict=True)]


def _square_ring(points: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return the corners for a closed ring that is rotated so that its axes are horizontal."""
    walls = _merge_parallel_walls([_fit_wall(run) for run in _split_ring(points, corners)])
    if len(corners) > 3 and len(walls) > 2:
        pairs = zip(walls, [*walls[1:], walls[0]], strict=True)
        squared = np.array([corner for pair in pairs for corner in _join_walls(*pair)])
        if len(squared) > 3 and 0.75 < _compute_area(squared) / _compute_area(points) < 1.33:
            return squared
    return _fit_rectangle(points)


def _fit_wall(run: np.ndarray) -> _Wall:
    start, end = complex(run[0]), complex(run[-1])
    chord = end - start
    if not chord:
        return _Wall(1, start, end, start, 1)
    direction = complex(chord.real) if abs(chord.real) > abs(chord.imag) else chord.imag * 1j
    direction /= abs(direction)
    if abs((chord / direction).imag) > 2 * _MAX_WALL_SHIFT:
        direction = chord / abs(chord)
    segments, midpoints = _compute_segments(run)
    steps = (segments / direction).real
    return _Wall(direction, start, end, complex(steps @ midpoints), float(steps.sum()))


def _merge_parallel_walls(walls: list[_Wall]) -> list[_Wall]:
    """Merge consecutive walls on nearly the same line, including the last and the first."""

    def merge_walls(first: _Wall, second: _Wall) -> bool:
        step = ((second.centre - first.centre) / first.direction).imag
        if first.direction != second.direction or abs(step) >= _MIN_STEP:
            return False
        first.end = second.end
        first.moment += second.moment
        first.length += second.length
        return True

    merged = walls[:1]
    for wall in walls[1:]:
        if not merge_walls(merged[-1], wall):
            merged.append(wall)
    return merged[1:] if len(merged) > 1 and merge_walls(merged[-1], merged[0]) else merged


def _join_walls(first: _Wall, second: _Wall) -> list[complex]:
    """Return the walls' intersection, or the two ends of a step if they do not meet nearby."""
    if abs(sine := (second.direction / first.direction).imag) > 0.1:
        distance = -((second.centre - first.centre) / second.direction).imag / sine
        corner = first.centre + distance * first.direction
        if abs(corner - first.end) < _MAX_CORNER_SHIFT:
            return [corner]
    return [
        wall.centre + ((first.end - wall.centre) / wall.direction).real * wall.direction
        for wall in (first, second)
    ]


def _compute_area(points: np.ndarray) -> float:
    offsets = points - points[0]
    products = offsets[:-1].conj() * offsets[1:]
    return float(products.imag.sum()) / 2


def _fit_rectangle(points: np.ndarray) -> np.ndarray:
    """Return the ring's bounding box, scaled to the ring's area."""
    low = complex(points.real.min(), points.imag.min())
    size = complex(points.real.max(), points.imag.max()) - low
    half_size = size / 2 * np.sqrt(abs(_compute_area(points)) / (size.real * size.imag))
    offsets = np.array([half_size, -half_size.conjugate(), -half_size, half_size.conjugate()])
    return low + size / 2 + offsets
