# shellcheck shell=bash disable=SC2154
# Comes before each sh block of the manual. Commands run as written, except where a function below notes that one is
#   checked: it costs too much to run in full, or
#   skipped: this machine lacks what it needs, so it was only parsed.
# The test sets $root, the checkout; $bin, which holds moe; and $notes, a file.
set -eo pipefail
PATH=$bin:$PATH

# The reader's folder: the checkout, a checkpoint, tensors for it and a trace.
mkdir cuda
ln -s "$root"/{bench,python,testdata} .
ln -s testdata/models/deepseek_v3 MODEL
for name in in out dump; do cp MODEL/case.safetensors $name.safetensors; done
printf '%s\n' layer,phase,step,expert {0,1},0,0,{0,5} {0,1},1,1,{2,7} {0,1},1,2,{2,3} >routes.csv
cp "$root"/cli/testdata/routed_experts.npy .
ln -s MODEL granite
for name in prose code; do cp "$root"/cli/testdata/capture.safetensors $name.safetensors; done
gzip -c routes.csv >qwen.route.csv.gz

fail() { echo "$*" >&2 && exit 1; }
checked() { echo "checked: $*" >>"$notes"; }

# lacks WHAT WHY skips, or fails if MOE_REQUIRE_WHAT is 1.
lacks() {
  local required=MOE_REQUIRE_$1
  [ "${!required}" != 1 ] || fail "$required is set, but $2"
  echo "skipped: $2" >>"$notes"
}

# attempt runs a command, which may fail only because a device or a library is missing.
attempt() {
  local said
  { said=$(command "$@" 2>&1 >&3) && return; } 3>&1
  case $said in
  *"--device cuda: "* | *"needs a cuda device"*) lacks GPU "$said" ;;
  *"--device webgpu: "*) lacks WEBGPU "$said" ;;
  *libnccl*) lacks NCCL "$said" ;;
  *) fail "$*: $said" ;;
  esac
}

# parse takes a command line of moe as far as opening a GPU, of which it is shown none, or MPI.
parse() {
  local said
  said=$(CUDA_VISIBLE_DEVICES='' command moe "$@" --device cuda 2>&1) || true
  [[ $said == *"--device cuda: "* || $said == *libmpi* ]] || fail "moe $*: $said"
}

moe() {
  [ "$1" = bench ] || { attempt moe "$@" && return; }
  parse "$@"
  checked "moe $*: it parses, and is run with a small shape and few tokens"
  local small=()
  while (($#)); do
    case $1 in
    --shape) small+=("$1" 256x256x8x2) && shift ;;
    --tokens) small+=("$1" "1,8") && shift ;;
    *) small+=("$1") ;;
    esac
    shift
  done
  attempt moe "${small[@]}" --brief --cache-kib 64
}

mpirun() {
  local line="$*" ranks=$2 program
  # shellcheck disable=SC2086
  parse ${line#* moe }
  if ! program=$(type -P mpirun); then
    lacks MPI "there is no mpirun"
  elif [[ $line == *nccl* ]] && (($(command moe devices | grep -cE '^cuda +[0-9]') < ranks)); then
    echo "skipped: NCCL needs $ranks GPUs" >>"$notes"
  else
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader LD_LIBRARY_PATH=${program%/*}/../lib:$LD_LIBRARY_PATH \
      attempt mpirun --allow-run-as-root --oversubscribe "$@"
  fi
}

# Go works in the checkout, so as to use its cache, and writes nothing there.
real_go() { command go -C "$root" "$@"; }

go() {
  case "$*" in
  "run ./cmd/moe "*) moe "${@:3}" ;;
  "build ./cmd/moe") ln -sf "$bin/moe" . ;; # which the test has just built so
  "install "*@latest) GOBIN=$bin real_go install "${2%@latest}" ;; # the checkout's version
  "mod init "* | "get "*@latest | "run . "*) checked "go $*: the part install of CI runs it in an empty folder" ;;
  "run ./kernels/"*)
    real_go "$@" -h
    checked "go $*: its flags parse"
    ;;
  "generate "*)
    [[ $(real_go generate -n "${@:2}" 2>&1) == "go run "* ]] || fail "go $*: nothing to generate"
    checked "go $*: it finds a generator"
    ;;
  "test "*)
    real_go test -n "${@:2}" >/dev/null 2>errors || fail "go $*: $(tail errors)"
    selects_tests "$@"
    checked "go $*: its flags, packages, tests and variables exist"
    ;;
  *) real_go "$@" ;;
  esac
}

# selects_tests looks in the sources for what a command line of tests names, since go test passes over what it cannot find.
selects_tests() {
  local word previous folders=() names=()
  for word; do
    case "${previous/test./} $word" in
    "-run ^$") ;;
    "-run "*) names+=("^func Test\w*(${word%%/*})") ;;
    "-bench "*) names+=("^func Benchmark\w*(${word%%/*})") ;;
    "-fuzz "*) names+=("^func $word\(") ;;
    *" ./"*) folders+=("$root/${word%...}") ;;
    *" -large" | *" -update") grep -rqF --include='*.go' "flag.Bool(\"${word#-}\"" "$root" || fail "$*: no test takes $word" ;;
    esac
    previous=$word
  done
  for word in "${names[@]}"; do
    grep -rqE --include='*_test.go' "$word" "${folders[@]}" || fail "$*: no test matches $word"
  done
  for word in "${!MOE_@}"; do
    grep -qx "$word" <<<"$inherited" || grep -rqF --include='*.go' "\"$word\"" "$root" || fail "$*: no test reads $word"
  done
}
inherited=$(printf '%s\n' "${!MOE_@}")

../cuda.test() {
  selects_tests ./cuda "$@"
  checked "cuda.test $*: its tests and variables exist"
}

compute-sanitizer() {
  while [[ $1 != *.test ]]; do shift; done
  "$@"
}

pip() { checked "pip $*: the part python of CI installs the package"; }

hf() { checked "hf $*: a small checkpoint stands in for the download"; }

moe-torch() {
  local word previous source=$root/python/src/moe_torch
  grep -qE "add_parser\(\s*\"$1\"" -z "$source/__main__.py" || fail "moe-torch has no command $1"
  for word; do
    [[ $word != --* ]] || grep -qF "add_argument(\"$word\"" "$source/__main__.py" || fail "moe-torch has no $word"
    [[ $word != *=* ]] || grep -qF "\"${word%%=*}\": " "$source/_trial.py" || fail "moe-torch has no setting $word"
    [ "$previous" != --output ] || cp "$root"/cli/testdata/capture.safetensors "$word"
    previous=$word
  done
  checked "moe-torch $*: it has these flags, and a stored capture stands in for its output"
}

micromamba() {
  for package in "${@:6}"; do grep -qF -- "$package" "$root/.ci/run" || fail "CI does not install $package"; done
  checked "micromamba $*: CI installs these packages"
}

python3() {
  if ! type -P python3 >/dev/null; then
    lacks PYTHON "there is no python3"
  elif [ "$1" = bench/compare.py ]; then
    sed -n 's/^floor,/moe,/p' "$2" >>"$3" # no peer has times for the small shape
    command python3 "$@"
  else # The others load PyTorch and full-size layers.
    command python3 -m ast "$1" >/dev/null
    for flag in "${@:2}"; do [[ $flag != --* ]] || grep -qF "add_argument(\"$flag\"" "$1" || fail "$1 has no $flag"; done
    checked "python3 $*: the script parses, and has these flags"
  fi
}

