#!/usr/bin/env bash
# Installs the project as users do, in a fresh environment outside the checkout, and runs it there:
# from a wheel with every extra, from a git URL, and then on upstream mmseg.
# It uses Python 3.15, unless PYTHON selects another interpreter.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
if [[ ${PYTHON:-} ]]; then version=3.14+; else version=3.15; fi
base_python=$("$checkout/tools/find_python.sh" $version)
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
"$base_python" -m venv env
export PATH=$work_directory/env/bin:$PATH PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

# A repository of the working tree, so that changes count before they are committed.
git init --quiet source
git -C source --work-tree "$checkout" add --all
git -C source -c user.name=test -c user.email=test@localhost commit --quiet --message Snapshot
git -C source checkout --quiet .

small=(train_dataloader.dataset.window_size=64 model.backbone.pretrained=False)
folder_to_map() {
    mmseg-diff init demo/data --out "$1.py" --iters 4 --batch-size 2 "${@:2}"
    mmseg-diff train "$1.py" --cfg-options default_hooks.checkpoint.interval=2 "${small[@]}"
    mmseg-diff predict "work_dirs/$1/model.pth" demo/data/val/images --out "$1"
}

echo "== From a wheel, on $(python --version)"
pip wheel --no-deps --wheel-dir wheels ./source
pip install --no-compile "$(echo wheels/*.whl)[all]"
if ! python -c "import cv2" 2>/dev/null; then
    pip uninstall --yes opencv-python
    pip install --force-reinstall --no-deps opencv-python-headless
fi
mmseg-diff demo
test -s demo/report.html
folder_to_map wheel
diff -r --exclude __pycache__ source/configs "$(python -c '
import mmseg_diff
print(mmseg_diff.config_path(""))')"

echo "== The vector, onnx and ddpm extras"
mmseg-diff predict demo/model.pth demo/data/val/images --out maps --vector polygons
python -c '
import pathlib, pyogrio
counts = [pyogrio.read_info(path)["features"] for path in pathlib.Path("polygons").iterdir()]
assert counts and all(counts), counts'
mmseg-diff export demo/model.pth --out model.onnx --window-size 64
python -c 'import onnx; onnx.checker.check_model("model.onnx")'
mmseg-diff init demo/data --out lulc.py --iters 2 --batch-size 2 --model lulc-segnet
mmseg-diff train lulc_ddpm.py --cfg-options train_dataloader.dataset.window_size=32 \
    train_cfg.max_iters=2 model.ddpm.widths=8,8,16,16 model.ddpm.layers=1
test -s work_dirs/lulc_ddpm/model.pth

echo "== From a git URL, with the baselines extra"
pip install --force-reinstall --no-deps "git+file://$work_directory/source"
folder_to_map git --model unetplusplus

echo "== With two stacks"
pip install --no-deps mmengine==0.10.7
if mmseg-diff check git.py 2>refusal; then exit 1; fi
grep "onedl-mmengine and mmengine are both installed" refusal

echo "== On upstream mmseg"
pip uninstall --yes mmengine onedl-mmengine onedl-mmcv onedl-mmsegmentation
pip install --no-deps mmengine==0.10.7 mmcv-lite==2.1.0 mmsegmentation==1.2.2 ftfy regex
for modules in mmseg_diff,mmengine mmseg,mmseg_diff; do
    python -c "import $modules
from mmengine.utils.dl_utils import mmcv_full_available
assert not mmcv_full_available()"
done
folder_to_map upstream
mkdir resumed
cp work_dirs/upstream/iter_2.pth resumed
mmseg-diff train upstream.py --work-dir resumed --resume --cfg-options "${small[@]}"
mmseg-diff test upstream.py resumed/model.pth --work-dir tested
cmp tested/metrics.json work_dirs/upstream/metrics.json
mmseg-diff predict demo/model.pth demo/data/val/images --out from-the-fork
echo "All installations work."
