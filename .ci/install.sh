# Uses the last commit as a user would, outside the checkout: first from a git URL, then from a module zip.
checkout=$PWD module=$(go list -m) version=v1.0.0

# Dependencies come from this machine's module cache and the module from a local repository, so nothing needs a network.
step go mod download
dependencies=file://$(go env GOMODCACHE)/cache/download
export GOSUMDB=off GIT_ALLOW_PROTOCOL=file

# use installs the command and builds a new module, both with an empty module cache, and runs a layer with each.
use() (
  export GOMODCACHE=$scratch/$1/modules GOBIN=$scratch/$1/bin
  mkdir -p "$scratch/$1/user"
  cd "$scratch/$1/user"
  step go install "$module/cmd/moe@$version"
  model=$GOMODCACHE/$module@$version/testdata/models/ernie4_5_vl_moe
  step "$GOBIN/moe" run "$model" --input "$model/case.safetensors" --output out.safetensors
  test -s out.safetensors
  step "$GOBIN/moe" check "$model" "$model/case.safetensors" --device auto

  cp "$checkout/.ci/outside/library/main.go" .
  go mod init example.com/user
  step go get "$module@$version" "$module/cuda@$version"
  step go run . "$model" | tee printed
  grep -qF '[{text 2} {vision 4}]' printed
  step go build "$module/cuda"
)

repository=$scratch/moe.git
git init --quiet --bare "$repository"
git -C "$repository" fetch --quiet --depth 1 "file://$checkout" "HEAD:refs/tags/$version"
git -C "$repository" symbolic-ref HEAD "refs/tags/$version"
GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$repository.insteadOf" GIT_CONFIG_VALUE_0="https://$module" \
  GONOPROXY=$module GOPROXY=$dependencies use git

# The go command has made the zip, within its limits of size. It lacks only the generator, a module of its own.
zips=$scratch/zips
mkdir -p "$zips/$module/@v"
cp "$scratch/git/modules/cache/download/$module/@v/"{list,$version.{info,mod,zip}} "$zips/$module/@v"
GONOPROXY=none GOPROXY=file://$zips,$dependencies use zip
step diff <(git ls-tree -r --name-only HEAD | grep -v '^experts/cpu/internal/simd/generate/' | sort) \
  <(find "$scratch/zip/modules/$module@$version" -type f -printf '%P\n' | sort)
du -h "$zips/$module/@v/$version.zip"
