"""Default colours for classes, chosen by their names."""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np

Colour = tuple[int, int, int]

ERROR_COLOUR: Colour = (230, 0, 160)

_BACKGROUND_COLOUR, _TREE_COLOUR, _BARE_COLOUR = (72, 72, 84), (27, 110, 55), (214, 186, 138)
_KEYWORDS_BY_COLOUR: dict[Colour, str] = {
    (214, 69, 65): "building built builtup roof house urban residential developed tower",
    (52, 120, 214): "water river lake sea ocean pond pool stream canal reservoir flood",
    _TREE_COLOUR: "tree forest forested wood wooded canopy coniferous deciduous broadleaf",
    (134, 148, 58): "brush brushwood shrub scrub bush heath hedge",
    (166, 217, 106): "grass vegetation veg lawn meadow pasture range herbaceous",
    (240, 200, 60): "crop farm agriculture agricultural arable cultivated paddy",
    (158, 158, 166): "road street highway motorway impervious pavement paved asphalt sidewalk",
    _BARE_COLOUR: "bare barren soil sand ground desert beach dirt rock",
    (64, 176, 166): "wetland mangrove marsh swamp bog",
    (150, 80, 200): "car vehicle truck bus",
    (205, 240, 250): "snow ice glacier",
    (222, 204, 236): "cloud",
    (44, 40, 110): "shadow",
    _BACKGROUND_COLOUR: "background other clutter unknown unclassified",
}
_COLOUR_BY_KEYWORD = {
    keyword: colour
    for colour, keywords in _KEYWORDS_BY_COLOUR.items()
    for keyword in keywords.split()
}
# Whole words match, since "street" contains "tree" and "broadleaf" contains "road".
_KEYWORD_PATTERN = re.compile(
    rf"\b(?:rail|sea|fresh|open|low|bare)?({'|'.join(_COLOUR_BY_KEYWORD)})"
    r"(?:land|body|bodies|way|course|top|cover|field|area|y)?(?:e?s)?\b"
)
_SHADE_SEPARATION = 0.12  # In Oklab, where black and white are 1 apart.


def _find_conventional_colour(name: str) -> Colour | None:
    """In a compound ("forest road") the last keyword decides, and in a list the first item."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|[\d_-]", " ", name).casefold().strip()
    if re.match(r"non|not? ", text):
        return _BACKGROUND_COLOUR
    if text == "land":  # As a keyword, it would decide "forest land".
        return _BARE_COLOUR
    for phrase in re.split(r"[,/&+(]|\b(?:and|or|with|on|in|of)\b", text):
        if re.search(r"\b(high|tall) +veg", phrase):
            return _TREE_COLOUR
        if keywords := _KEYWORD_PATTERN.findall(phrase):
            return _COLOUR_BY_KEYWORD[keywords[-1]]
    return None


def _convert_to_oklab(colours: Sequence[Sequence[int]]) -> np.ndarray:
    """Convert (N, 3) sRGB bytes to Ottosson's (2020) perceptually uniform coordinates."""
    rgb = np.array(colours) / 255
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_cones = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
    to_lab = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]
    return np.cbrt(linear @ np.transpose(to_cones)) @ np.transpose(to_lab)


def build_default_palette(classes: Sequence[str]) -> tuple[Colour, ...]:
    """Return one distinct colour for each class.

    A common name gets its conventional colour, or a shade of it if an earlier class has that
    colour. Any other name gets the colour of moderate lightness and chroma that is farthest from
    those in use.
    """
    conventional_colours = [_find_conventional_colour(name) for name in classes]
    palette = {
        conventional_colours.index(colour): colour for colour in conventional_colours if colour
    }
    # Label files may be read by these colours, so none is a grey that could stand for a value.
    levels = range(30, 241, 14)
    candidates = [(r, g, b) for r, g, b in product(levels, repeat=3) if not r == g == b]
    coordinates = _convert_to_oklab(candidates)
    lightness, chroma = coordinates[:, 0], np.linalg.norm(coordinates[:, 1:], axis=1)
    is_moderate = (lightness > 0.45) & (lightness < 0.88) & (chroma > 0.05) & (chroma < 0.18)

    def measure_distances(colour: Colour, lightness_weight: float = 1) -> np.ndarray:
        differences = coordinates - _convert_to_oklab([colour])
        return np.linalg.norm(differences * (lightness_weight, 1, 1), axis=1)

    # Pictures use black for unlabelled pixels and white for nodata.
    used_colours = [(0, 0, 0), (255, 255, 255), ERROR_COLOUR, *palette.values()]
    separations = np.min([measure_distances(colour) for colour in used_colours], axis=0)
    remaining_indices = [index for index in range(len(classes)) if index not in palette]
    for index in sorted(remaining_indices, key=lambda index: not conventional_colours[index]):
        scores = separations * is_moderate
        if base_colour := conventional_colours[index]:
            hue_distances = measure_distances(base_colour, lightness_weight=0.2)
            scores = np.minimum(separations, _SHADE_SEPARATION) - 0.5 * hue_distances
        palette[index] = candidates[np.where(separations > 1e-6, scores, -np.inf).argmax()]
        separations = np.minimum(separations, measure_distances(palette[index]))
    return tuple(palette[index] for index in range(len(classes)))
