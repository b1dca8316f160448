import pytest

from mmseg_diff.errors import InputError
from mmseg_diff.geo.labels.class_table import read_class_table


def parse_table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "classes.csv").write_bytes(text.encode(encoding))
    return [tuple(row) for row in read_class_table(tmp_path / "classes.csv")]


@pytest.mark.parametrize(
    "text",
    [
        'value,name\n10,forêt\n20,"=A1, <b>"\n',
        "\ufeffValue;Name\r\n10;forêt\r\n;\r\n\r\n20;=A1, <b>\r\n;;\r\n",
        "sep=;\nLand cover\n\n NAME ; ID ;notes\nforêt ; 10,0 ;x\n=A1, <b>;20.0;\n",
        "class_id\tclass_name\r10\tforêt\r20\t=A1, <b>",
    ],
)
def test_spreadsheet_dialects_are_parsed(tmp_path, text):
    assert parse_table(tmp_path, text) == [("forêt", 10, None), ("=A1, <b>", 20, None)]


@pytest.mark.parametrize(
    "text",
    [
        "colour,name\n#8429F6,land",
        'color,name\n"132, 41, 246",land',
        "colour,name\n132,41,246,land",
        "value;name\n132 41 246;land",
        "class;name;color\n;land;132,41,246,255",
        "name,r,g,b\nland,132,41,246",
    ],
)
def test_colour_formats_are_parsed(tmp_path, text):
    assert parse_table(tmp_path, text) == [("land", None, (132, 41, 246))]


@pytest.mark.parametrize(
    "text, encoding, message",
    [
        ("value,name\n1,forêt", "cp1252", "Save it as CSV UTF-8"),
        ("value,name\n1,a", "utf-16", "Save it as CSV UTF-8"),
        ("1,a\n2,b", "utf-8", "no header"),
        ("value,name\n1,a\n1,b", "utf-8", "line 3: 1 is duplicated"),
        ("value,name\n1.5,a", "utf-8", "line 2: '1.5' is neither"),
        ("value,name\n1,grass, crops", "utf-8", "line 2: there are more cells"),
        ('value,name\n1,"a\n2,b', "utf-8", "never closed"),
        ('colour,name\n"-5,0,0",a', "utf-8", "is neither"),
        ("value,name\n1,", "utf-8", "line 2: a class needs a name"),
    ],
)
def test_invalid_tables_report_the_cause(tmp_path, text, encoding, message):
    with pytest.raises(InputError, match=message):
        parse_table(tmp_path, text, encoding)
