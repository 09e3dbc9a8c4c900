#!/usr/bin/env bash
# Builds what `make test-tts` needs. What is already there is kept.
#
#   .venv-tts       coqui-tts 0.28 with Coqui's trainer 0.4. The tests put ours first on PYTHONPATH.
#                   Set TTS_TEST_ENV to use an environment that you already have.
#   .venv-tts-0.27  coqui-tts 0.27 and Coqui's trainer 0.3, each as a folder to put in front of that environment.
#   .venv-hezar     Hezar alone, as a folder to put in front of .venv, which has what it imports.
set -euo pipefail
cd "$(dirname "$0")/../.."
command -v espeak-ng >/dev/null || { echo "The tests speak their data with espeak-ng. Install it." >&2; exit 1; }

environment=${TTS_TEST_ENV:-.venv-tts}
python=$environment/bin/python
old=.venv-tts-0.27
stamp=$(cksum <tests/tts/setup.sh)
is_built() { [[ -f $1/ready && $(<"$1/ready") == "$stamp" ]]; }
install() { "$python" -m pip install --quiet --no-compile --disable-pip-version-check "$@"; }

if [[ -z ${TTS_TEST_ENV:-} ]] && ! is_built "$environment"; then
    "${PYTHON:-python3}" -m venv --clear "$environment"
    # One command, or torchaudio would choose its own torch. coqui-tts imports six without declaring it.
    install torch==2.13.0 torchaudio==2.11.1 torchcodec==1.0.0 coqui-tts==0.28.0 coqui-tts-trainer==0.4.0 \
        coqpit-config==0.2.5 transformers==5.27.1 librosa==0.11.0 six==1.17.0
    # torchaudio's native libraries link against CUDA, and do not load beside a CPU torch. TTS needs only its Python.
    if ! "$python" -c 'import torchaudio' 2>/dev/null; then
        rm "$environment"/lib/python*/site-packages/torchaudio/lib/*.so
    fi
    echo "$stamp" >"$environment/ready"
fi

if ! is_built "$old"; then
    rm -rf "$old"
    # Without dependencies, because 0.27 asks for an older torch than it needs. These are what it imports.
    install --no-deps --target "$old/tts" coqui-tts==0.27.2 transformers==4.55.4 tokenizers==0.21.4 \
        huggingface-hub==0.36.0 kernels==0.9.0 gruut==2.4.0 gruut-ipa==0.13.0 babel==2.17.0 dateparser==1.1.8 \
        jsonlines==1.2.0 python-crfsuite==0.9.11 pytz==2025.2 tzlocal==5.3.1
    install --no-deps --target "$old/trainer" coqui-tts-trainer==0.3.3
    echo "$stamp" >"$old/ready"
fi

if ! is_built .venv-hezar; then
    rm -rf .venv-hezar
    install --no-deps --target .venv-hezar hezar==1.0.0
    echo "$stamp" >.venv-hezar/ready
fi
