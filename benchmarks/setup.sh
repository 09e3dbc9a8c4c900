#!/usr/bin/env bash
# The peers get an environment of their own, because Coqui's trainer has the same import name as this one.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv-peers/bin/python ] || "${PYTHON:-python3}" -m venv .venv-peers
.venv-peers/bin/python -m pip install --quiet torch==2.13.0 coqui-tts-trainer==0.4.0 lightning==2.6.6 \
    transformers==5.27.1 accelerate peft pytorch-ignite
