"""The manual's commands run, or at least parse, and its links and names exist."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import rasterio.shutil
from helpers import REPO, SMALL_FAST, read_raster

from mmseg_diff.cli import build_parser, main

PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", *sorted(REPO.glob("docs/**/*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    text = "".join(blocks(page, "bash")).replace("\\\n", "").replace("$model", "one-pass")
    lines = (shlex.split(line, comments=True) for line in text.splitlines())
    return [words[1:] for words in lines if words[:1] == ["mmseg-diff"]]


@pages
def test_commands_parse_and_links_and_paths_exist(page):
    for command in commands(page):
        build_parser().parse_args(command)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    if page.stem != "CHANGELOG":
        paths = r"(?<![\w/])(?:configs|tools|benchmarks|tests)/[\w/]+\.(?:py|sh)"
        named = re.findall(paths, page.read_text())
        assert not [p for p in named if "NAME" not in p and not (REPO / p).exists()]


@pytest.mark.parametrize("name", ["getting-started", "your-data", "mapping", "training"])
def test_a_page_can_be_followed(tmp_path, training_artifacts, monkeypatch, name):
    """On a tiny town and model. The three long commands have tests of their own."""
    monkeypatch.chdir(tmp_path)
    for folder in ("demo/data", "survey"):
        shutil.copytree(training_artifacts.data, folder)
    shutil.copytree("survey/val/images", "tiles")
    for kind, copy in (("images", "ortho"), ("dsm", "surface")):
        shutil.copy(f"survey/val/{kind}/district3.tif", f"{copy}.tif")
    for kind in ("images", "dsm", "labels"):
        Path(f"survey/val/{kind}/district3.tif").rename(f"survey/val/{kind}/south.tif")
    for path in ("tiles/district4.tif", "tiles/district5.tif"):
        Path(path).unlink()
    rasterio.shutil.copy("surface.tif", "county.vrt", driver="VRT")
    shutil.copy(training_artifacts.model, "model.pth")
    shorter = "train_cfg = dict(max_iters=2)\n"
    if name == "training":
        Path("survey.py").write_text(training_artifacts.config.read_text() + shorter)

    page = REPO / f"docs/{name}.md"
    for command in commands(page):
        if command[0] not in ("demo", "export", "compare"):
            main(command)
        for config in Path().glob("*.py") if command[0] == "init" else ():
            config.write_text(config.read_text() + SMALL_FAST + shorter)
    for code in blocks(page, "python"):
        exec(code, {})
    maps = [path for folder in Path().glob("*maps") for path in folder.iterdir()]
    assert any(
        read_raster(path).shape == (1, 160, 160) for path in maps if path.suffix in (".tif", ".png")
    )


def test_the_page_on_updating_can_be_followed(tmp_path, training_artifacts, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for kind, name in (("images", "ortho"), ("dsm", "surface"), ("labels", "old")):
        shutil.copy(training_artifacts.data / f"val/{kind}/district3.tif", f"{name}.tif")
    shutil.copy(training_artifacts.model, "model.pth")
    page = REPO / "docs/updating.md"
    update, correct = commands(page)
    main([*update, "--vector", "marks.gpkg", "--vector-classes", "building"])
    main(correct)
    exec(*blocks(page, "python"), {})
    assert Path("maps/ortho_changes.gpkg").exists()
    assert read_raster("session.tif")[0, 40, 80] == 1
    assert (read_raster("corrected.tif") == read_raster("old.tif")).mean() > 0.9


def test_an_own_denoiser_trains_maps_and_exports_as_the_manual_says(
    tmp_path, training_artifacts, monkeypatch, capsys
):
    from mmseg.registry import MODELS

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(MODELS, "_module_dict", dict(MODELS.module_dict))
    for kind in ("images", "dsm"):
        Path(f"survey/val/{kind}").mkdir(parents=True)
        source = training_artifacts.data / f"val/{kind}/district3.tif"
        shutil.copy(source, f"survey/val/{kind}/south.tif")
    page = REPO / "docs/extending.md"
    module, config, trajectory = blocks(page, "python")
    Path("my_parts.py").write_text(module)
    Path("mine.py").write_text(config + "train_cfg = dict(max_iters=2)")
    shutil.copy(training_artifacts.config, "survey.py")
    train, predict, export = commands(page)

    def unload_module():
        del sys.modules["my_parts"], MODELS.module_dict["TinyDenoiser"]

    main(train)
    unload_module()
    for command in (predict, export):
        with pytest.raises(SystemExit, match=r"'TinyDenoiser'.*--import MODULE"):
            main(command[:-2])
    main(predict)
    assert read_raster("maps/south.tif").shape == (1, 160, 160)
    unload_module()
    # The test stops at the window check, after the model is built. Exporting takes many seconds.
    with pytest.raises(SystemExit, match="8 x 8"):
        main([*export[:-1], str(tmp_path / "my_parts.py"), "--window-size", "8"])
    capsys.readouterr()
    exec(trajectory, {})
    sides = re.findall(r"Size\(\[1, 5, (\d+), ", capsys.readouterr().out)
    assert sides == ["10", "20", "40"]
    unload_module()


def test_the_reference_names_every_option_and_registered_part(mmseg_scope):
    from mmseg import registry

    text = (REPO / "docs/reference.md").read_text()
    (subcommands,) = build_parser()._subparsers._group_actions
    names = [
        action.option_strings[0]
        for parser in subcommands.choices.values()
        for action in parser._actions[1:]
        if action.option_strings
    ]
    for kind in ("MODELS", "DATASETS", "TRANSFORMS", "METRICS", "HOOKS", "OPTIMIZERS"):
        parts = getattr(registry, kind).module_dict.items()
        names += [name for name, part in parts if part.__module__.startswith("mmseg_diff")]
    assert not [name for name in names if not re.search(rf"{name}\b", text)]
