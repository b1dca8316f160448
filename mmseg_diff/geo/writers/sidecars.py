"""The files beside an output that writing the output replaces, such as its ``.aux.xml``."""

import hashlib
from pathlib import Path
from xml.etree import ElementTree

from mmseg_diff.geo.legend import Legend
from mmseg_diff.geo.writers.class_encoding import ClassEncoding
from mmseg_diff.geo.writers.vector_formats import VECTOR_FORMATS, list_side_files

_OWNER_DOMAIN = "MMSEG_DIFF"
# The name, GDALRATFieldType and GDALRATFieldUsage of each column of a raster attribute table.
_TABLE_COLUMNS = (("Value", 0, 5), ("Class", 2, 2), ("Red", 0, 6), ("Green", 0, 7), ("Blue", 0, 8))


def list_sidecar_paths(path: Path) -> list[Path]:
    return [Path(f"{path}{suffix}") for suffix in (".aux.xml", ".ovr")] + list_side_files(path)


def write_sidecar(path: Path, legend: Legend, encoding: ClassEncoding) -> None:
    """Add the class names, which QGIS reads, and an owner mark to the ``.aux.xml`` of ``path``."""
    sidecar_path = Path(f"{path}.aux.xml")
    root = ElementTree.Element("PAMDataset")
    if sidecar_path.exists():  # GDAL stores a PNG's georeference in it.
        root = ElementTree.parse(sidecar_path).getroot()
    metadata = ElementTree.SubElement(root, "Metadata", domain=_OWNER_DOMAIN)
    ElementTree.SubElement(metadata, "MDI", key="WRITER").text = "predict"
    if (band := root.find("PAMRasterBand")) is None:
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    if encoding.dtype in ("uint8", "uint16"):  # A category's position is its pixel value.
        names = dict(zip(encoding.values, legend.classes, strict=True))
        categories = ElementTree.SubElement(band, "CategoryNames")
        for value in range(max(names) + 1):
            ElementTree.SubElement(categories, "Category").text = names.get(value)
    if not encoding.is_identity:
        band.append(_build_attribute_table(legend, encoding))
    ElementTree.ElementTree(root).write(sidecar_path, "utf-8", xml_declaration=False)


def _build_attribute_table(legend: Legend, encoding: ClassEncoding) -> ElementTree.Element:
    """Unlike a colour table and category names, it also describes negative and 32-bit codes."""
    table = ElementTree.Element("GDALRasterAttributeTable", tableType="thematic")
    for index, column in enumerate(_TABLE_COLUMNS):
        definition = ElementTree.SubElement(table, "FieldDefn", index=str(index))
        for tag, text in zip(("Name", "Type", "Usage"), column, strict=True):
            ElementTree.SubElement(definition, tag).text = str(text)
    rows = sorted(zip(encoding.values, legend.classes, legend.palette, strict=True))
    for index, (value, name, colour) in enumerate(rows):
        row = ElementTree.SubElement(table, "Row", index=str(index))
        for cell in (value, name, *colour):
            ElementTree.SubElement(row, "F").text = str(cell)
    return table


def write_file_record(path: Path, signature: str) -> None:
    """Store ``signature``, and the digests of ``path`` and its side files, in its ``.aux.xml``."""
    items = {"SIGNATURE": signature}
    for file_path in filter(Path.exists, [path, *list_side_files(path)]):
        items[_get_digest_key(file_path)] = _compute_digest(file_path)
    root = ElementTree.Element("PAMDataset")
    metadata = ElementTree.SubElement(root, "Metadata", domain=_OWNER_DOMAIN)
    for key, text in items.items():
        ElementTree.SubElement(metadata, "MDI", key=key).text = text
    ElementTree.ElementTree(root).write(f"{path}.aux.xml", "utf-8", xml_declaration=False)


def _read_file_record(path: Path) -> dict[str | None, str | None]:
    try:
        root = ElementTree.parse(f"{path}.aux.xml").getroot()
    except (OSError, ElementTree.ParseError):
        return {}
    items = root.iterfind(f"Metadata[@domain='{_OWNER_DOMAIN}']/MDI")
    return {item.get("key"): item.text for item in items}


def read_recorded_signature(path: Path) -> str | None:
    return _read_file_record(path).get("SIGNATURE")


def matches_file_record(path: Path) -> bool:
    """Return whether ``path`` and each recorded side file are as they were written."""
    record = _read_file_record(path)
    side_paths = [side for side in list_side_files(path) if _get_digest_key(side) in record]
    return all(_has_recorded_digest(file_path, record) for file_path in [path, *side_paths])


def _has_recorded_digest(path: Path, record: dict[str | None, str | None]) -> bool:
    digest = record.get(_get_digest_key(path))
    return digest is not None and path.is_file() and digest == _compute_digest(path)


def _get_digest_key(path: Path) -> str:
    return f"SHA256_{path.suffix[1:].upper()}"


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_disposable_sidecar(path: Path, legend: Legend) -> bool:
    """Return whether the file remains from a deleted output, and holds nothing by the user.

    That is a file with the owner mark or, from release 0.2, with only the names of ``legend``.
    Statistics and histograms do not count, because a GIS computes them when it displays a raster.
    A side file, such as a Shapefile's ``.dbf``, must have the digest in its main file's record.
    """
    main_paths = [
        path.with_suffix(suffix)
        for suffix, vector_format in VECTOR_FORMATS.items()
        if path.suffix in vector_format.side_suffixes
    ]
    if main_paths:
        return any(_has_recorded_digest(path, _read_file_record(main)) for main in main_paths)
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError:
        return False
    if root.find(f"Metadata[@domain='{_OWNER_DOMAIN}']") is not None:
        return True
    cached_elements = {
        *root.iterfind(".//Histograms//*"),
        *root.iterfind("PAMRasterBand/Description"),  # GDAL copies it from the raster.
        *root.iterfind(".//Metadata[@domain='IMAGE_STRUCTURE']/*"),
        *(item for item in root.iter("MDI") if item.get("key", "").startswith("STATISTICS_")),
    }
    values = [
        element.text
        for element in root.iter()
        if element not in cached_elements and (element.text or "").strip()
    ]
    return values == list(legend.classes) or bool(cached_elements and not values)
