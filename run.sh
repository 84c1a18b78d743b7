#!/usr/bin/env bash
# ./run.sh            train a small model, and compare its memory and speed with the baselines
# ./run.sh test       run the tests
# ./run.sh gpu-check  on a GPU, in under 8 minutes: the GPU tests, a killed and resumed run, and the timings
# ./run.sh NAME ...   run that subcommand; `train` runs under the deepspeed launcher, on every GPU
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
python=${PYTHON:-python3}

install_package() {
  echo "Setting up $venv" >&2
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12) and "ds-lowrank needs Python 3.12 or later; set PYTHON.")'
  "$python" -m venv "$venv"
  local pip=("$venv/bin/python" -m pip install --quiet) torch_home
  if torch_home=$("$python" -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' 2>/dev/null); then
    # Unlike --system-site-packages, this also finds a torch in a conda or virtual environment.
    echo "$torch_home" >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/installed-torch.pth"
  elif [[ $(uname -s) == Linux ]] && ! nvidia-smi -L >/dev/null 2>&1; then
    # A CPU build avoids several GB of CUDA libraries.
    "${pip[@]}" --retries 1 --index-url https://download.pytorch.org/whl/cpu torch 2>/dev/null ||
      echo "Found no CPU build of torch; taking the default one." >&2
  fi
  "${pip[@]}" --editable "$root[test]"
  echo "$expected_checksum" >"$venv/installed"
}

expected_checksum=$(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum)
[[ $(cat "$venv/installed" 2>/dev/null) == "$expected_checksum" ]] || install_package
export PATH=$venv/bin:$PATH

case ${1:-demo} in
demo)
  mkdir -p "$root/runs"
  run=$(mktemp -d "$root/runs/demo-XXXX")
  job=(--model crnet-60m --tokenizer bytes --seq-len 128 --micro-batch 4 --steps 80)
  ds-lowrank train --launch "${job[@]}" --print-every 20 --eval-tokens 8192 --output "$run"
  ds-lowrank profile "${job[@]}" --variants lowrank checkpoint transformers --output "$run/profile.json"
  echo "A sample, after 80 steps on Python's help texts:"
  ds-lowrank generate "$run" --prompt "The value of"
  printf '\nNext, on your own text:  %q train --data DIRECTORY --model crnet-60m --steps 2000 --output runs/first\n' "$0"
  ;;
test)
  cd "$root"
  exec pytest --numprocesses 2 --dist loadfile "${@:2}"
  ;;
gpu-check) PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec python -m benchmarks.gpu_check "${@:2}" ;;
train) exec ds-lowrank "$@" --launch ;;
*) exec ds-lowrank "$@" ;;
esac
