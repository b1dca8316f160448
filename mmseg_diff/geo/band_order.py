"""What a file's bands are called, and the order in which a model reads them."""

import re
from collections.abc import Sequence

from rasterio.io import DatasetReader

RGB_NAMES = ("red", "green", "blue")
UNNAMED = ""

#: Patterns in band descriptions. Earlier entries take precedence.
_SPECTRAL_PATTERNS = {
    "rededge": r"red ?edge",
    "nir": r"nir|near ?infra ?red|near ir|^infra ?red$|^ir$",
    "red": r"red|^r$",
    "green": r"green|^g$",
    "blue": r"blue|^b$",
}
_NON_SPECTRAL_TAGS = ("undefined", "gray", "grey", "alpha", "palette")


def read_band_names(raster: DatasetReader, indexes: Sequence[int]) -> list[tuple[str, ...]]:
    """Return the names that descriptions give the bands at ``indexes``, then those of tags.

    A source that names no band, or two bands alike, is left out.
    """
    all_descriptions, all_tags = raster.descriptions, raster.colorinterp
    descriptions = [all_descriptions[index - 1] or "" for index in indexes]
    tags = [all_tags[index - 1].name.lower() for index in indexes]
    # GDAL gives any four bytes the first tags, and ENVI's only choose the bands to display.
    if tags == [*RGB_NAMES, "alpha"] or (raster.driver == "ENVI" and len(tags) > 3):
        tags = []
    names = [_parse_description(text) for text in descriptions]
    if not _is_unique(names):  # Such as "red 2019" and "red 2020".
        names = [text.casefold() for text in descriptions]
    sources = names, [UNNAMED if tag in _NON_SPECTRAL_TAGS else tag for tag in tags]
    return [tuple(source) for source in sources if any(source) and _is_unique(source)]


def _parse_description(description: str) -> str:
    text = " ".join(re.findall(r"[^\W_]+", description.casefold()))
    for name, pattern in _SPECTRAL_PATTERNS.items():
        if re.search(rf"\b({pattern})\b", text):
            return name
    if re.fullmatch(r"(band|layer|channel) ?\d+", text):  # Software numbers bands by position.
        return UNNAMED
    return re.sub(r"^b0(?=\d$)", "b", text)


def _is_unique(names: Sequence[str]) -> bool:
    known_names = list(filter(None, names))
    return len(set(known_names)) == len(known_names)


def match_band_names(names: Sequence[str], expected_names: Sequence[str]) -> list[int] | None:
    """Return the position in ``names`` of each expected band, or None if they do not correspond."""
    matches = {
        target: names.index(name)
        for target, name in enumerate(expected_names)
        if name and name in names
    }
    sources = [index for index in range(len(names)) if index not in matches.values()]
    targets = [index for index in range(len(names)) if index not in matches]
    if not matches or (len(targets) > 1 and sources != targets):
        return None
    for source, target in zip(sources, targets, strict=True):
        if names[source] and expected_names[target]:
            return None
        matches[target] = source
    return [matches[target] for target in range(len(names))]


def format_band_names(names: Sequence[str]) -> str:
    return ", ".join(name or "unnamed" for name in names)
