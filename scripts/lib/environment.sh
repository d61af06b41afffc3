# shellcheck shell=bash
# Creates the environments that cmake/environment-*.yml describe, once each, in the user's cache folder.

troupe_root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
troupe_cache=${TROUPE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/troupe}

flashinfer_version=0.7.2.post1
# It is the release that goes with the cuDNN of PyTorch's wheel.
cudnn_frontend_version=1.18.0
micromamba_version=2.9.0-0
micromamba_sha256=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3

say() { printf 'troupe: %s\n' "$*" >&2; }

fail() {
  say "$*"
  exit 1
}

# Prints TROUPE_BACKEND: by default cuda where there is an NVIDIA driver, and else cpu.
backend() {
  local found=cpu
  if [[ -e /proc/driver/nvidia/version || -e /dev/nvidiactl ]] || command -v nvidia-smi >/dev/null; then found=cuda; fi
  found=${TROUPE_BACKEND:-$found}
  [[ $found == cpu || $found == cuda ]] || fail "TROUPE_BACKEND is $found, but must be cpu or cuda"
  echo "$found"
}

# Prints the path of a program that solves environments, fetching micromamba if there is none.
find_solver() {
  local name fetched=$troupe_cache/micromamba-$micromamba_version
  for name in micromamba mamba conda; do
    command -v "$name" && return
  done
  if [[ ! -x $fetched ]]; then
    say "fetching micromamba $micromamba_version"
    curl --fail --location --silent --show-error --retry 3 --output "$fetched.part" \
      "https://github.com/mamba-org/micromamba-releases/releases/download/$micromamba_version/micromamba-linux-64" ||
      fail "could not fetch micromamba: put micromamba, mamba or conda on PATH"
    sha256sum --check --status <<<"$micromamba_sha256  $fetched.part" ||
      fail "the fetched micromamba has the wrong checksum: put micromamba, mamba or conda on PATH"
    chmod +x "$fetched.part"
    mv "$fetched.part" "$fetched"
  fi
  echo "$fetched"
}

# Prints the prefix of environment $1, creating it first if need be.
environment() {
  local file=$troupe_root/cmake/environment-$1.yml prefix solver
  prefix=$troupe_cache/$1-$(sha256sum <"$file" | cut -c1-12)
  if [[ ! -e $prefix/.complete ]]; then
    [[ $(uname -sm) == "Linux x86_64" ]] || fail "these scripts need Linux on x86-64"
    mkdir -p "$troupe_cache"
    (
      flock 9
      [[ -e $prefix/.complete ]] && exit
      solver=$(find_solver) || exit
      say "creating the $1 environment in $prefix (once; a few minutes)"
      rm -rf "$prefix"
      # From a copy, because the solver writes pip's requirements beside the file.
      cp "$file" "$prefix.yml"
      # The solver looks for a driver, which building does not need.
      [[ $1 != cuda ]] || export CONDA_OVERRIDE_CUDA=13.0
      MAMBA_ROOT_PREFIX=${MAMBA_ROOT_PREFIX:-$troupe_cache/mamba} \
        "$solver" env create --yes --quiet --prefix "$prefix" --file "$prefix.yml" >&2 ||
        fail "could not create the $1 environment"
      touch "$prefix/.complete"
    ) 9>"$prefix.lock" || return
  fi
  echo "$prefix"
}

# Prints the prefix that holds CAF 0.17: CAF_ROOT, or Debian's packages unpacked without root.
caf_prefix() {
  if [[ -n ${CAF_ROOT:-} ]]; then
    echo "$CAF_ROOT"
    return
  fi
  local prefix=$troupe_cache/caf-0.17
  if [[ ! -d $prefix ]]; then
    command -v apt-get >/dev/null || fail "without apt-get, set CAF_ROOT to an installation of CAF 0.17.6"
    say "fetching CAF 0.17"
    (
      work=$(mktemp -d "$troupe_cache/caf.XXXXXX") || exit
      trap 'rm -rf "$work"' EXIT
      cd "$work" && mkdir -p lists/partial cache root || exit
      # Private package lists: the system's may be absent, and only root can refresh them.
      apt=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
      apt-get -qq "${apt[@]}" update >&2 || say "some package lists could not be fetched"
      # Asked for, since releases give library packages different suffixes.
      mapfile -t libraries < <(apt-cache "${apt[@]}" depends libcaf-dev | grep -o 'libcaf-[a-z]*0\.17[a-z0-9]*')
      ((${#libraries[@]} > 0)) && apt-get -qq "${apt[@]}" download libcaf-dev "${libraries[@]}" >&2 ||
        fail "could not fetch CAF: set CAF_ROOT to an installation of CAF 0.17.6"
      for package in ./*.deb; do dpkg -x "$package" root || exit; done
      mv -T root/usr "$prefix" || [[ -d $prefix ]]
    ) || return
  fi
  echo "$prefix"
}

# pip_files CUDA_PREFIX PACKAGE VERSION prints the folder of a Python package that is fetched only for its headers.
pip_files() {
  local prefix=$troupe_cache/$2-$3 work
  if [[ ! -d $prefix ]]; then
    say "fetching $2 $3"
    work=$(mktemp -d "$prefix.XXXXXX")
    "$1/bin/python" -m pip install --quiet --no-deps --no-compile --root-user-action ignore --target "$work" \
      "$2==$3" >&2 || fail "could not fetch $2"
    mv -T "$work" "$prefix" || [[ -d $prefix ]] || return
  fi
  echo "$prefix"
}

# add_cuda_options CPU_PREFIX CAF_PREFIX extends `cmake_options` for a build against PyTorch's pip wheel.
add_cuda_options() {
  local cuda flashinfer cudnn_frontend site libraries
  cuda=$(environment cuda)
  flashinfer=$(pip_files "$cuda" flashinfer-python "$flashinfer_version")
  cudnn_frontend=$(pip_files "$cuda" nvidia-cudnn-frontend "$cudnn_frontend_version")
  site=$("$cuda/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  # PyTorch's libraries come first, since the cpu environment has others of the same names.
  libraries="$site/torch/lib;$site/nvidia/cu13/lib;$site/nvidia/cudnn/lib;$site/nvidia/nccl/lib;$1/lib"
  PATH=$PATH:$cuda/bin
  cmake_options+=(
    -DTROUPE_BACKEND=cuda -DCUTLASS_INCLUDE_DIR="$cuda/include"
    -DFLASHINFER_INCLUDE_DIR="$flashinfer/flashinfer/data/include" -DCUDNN_FRONTEND_INCLUDE_DIR="$cudnn_frontend/include"
    -DCMAKE_PREFIX_PATH="$site/torch;$site/nvidia/cu13;$site/nvidia/cudnn;$site/nvidia/nccl;$1"
    -DCMAKE_CUDA_COMPILER="$cuda/bin/nvcc" -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache
    -DCMAKE_CUDA_HOST_COMPILER="$1/bin/x86_64-conda-linux-gnu-g++" -DCUDAToolkit_ROOT="$cuda/targets/x86_64-linux"
    -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON -DCMAKE_INSTALL_RPATH="$libraries;$2/lib;$2/lib/x86_64-linux-gnu"
  )
}

# Puts the back end's tools on PATH, and sets `cmake_options` and `compile_jobs`.
# shellcheck disable=SC2034
use_toolchain() {
  local prefix caf jobs
  prefix=$(environment cpu)
  caf=$(caf_prefix)
  export PATH=$prefix/bin:$PATH
  # Objects are cached by content, so a second clone or a CI run compiles only what differs.
  export CCACHE_DIR=${CCACHE_DIR:-$troupe_cache/ccache} CCACHE_BASEDIR=$troupe_root CCACHE_DEPEND=1
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime

  # UCX patches mmap before main(), which takes 0.4 s, for a cache of registrations. Troupe registers its buffers itself.
  if ! grep -qs '^\[Troupe\]' "$prefix/etc/ucx/ucx.conf"; then
    mkdir -p "$prefix/etc/ucx"
    printf '\n[Troupe]\nUCX_MEM_EVENTS=no\n' >>"$prefix/etc/ucx/ucx.conf"
  fi

  cmake_options=(
    -DCAF_ROOT="$caf"
    -DCMAKE_C_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-gcc"
    -DCMAKE_CXX_COMPILER="$prefix/bin/x86_64-conda-linux-gnu-g++"
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_LINKER_TYPE=MOLD
    # RPATH, unlike RUNPATH, also serves CAF's own dependencies and wins over LD_LIBRARY_PATH.
    "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--disable-new-dtags"
  )
  if [[ $(backend) == cuda ]]; then
    add_cuda_options "$prefix" "$caf"
  else
    cmake_options+=(-DCMAKE_PREFIX_PATH="$prefix" -DCMAKE_BUILD_RPATH="$prefix/lib")
  fi

  # A file that includes LibTorch or CAF takes up to 2 GiB to compile.
  jobs=$(awk -v cores="$(nproc)" '/MemTotal/ { fit = int($2 / 2097152); print (fit < 1 ? 1 : fit < cores ? fit : cores) }' /proc/meminfo)
  compile_jobs=${TROUPE_JOBS:-$jobs}
}

# configure SOURCE BUILD OPTIONS... runs CMake afresh, unless BUILD has these options already.
configure() {
  [[ $(cat "$2/.options" 2>/dev/null) != "$troupe_root ${*:3}" ]] || return 0
  say "configuring $2"
  cmake --fresh -S "$1" -B "$2" -G Ninja "${@:3}" >"$2/configure.log" 2>&1 || { cat "$2/configure.log" >&2 && exit 1; }
  echo "$troupe_root ${*:3}" >"$2/.options"
}

# Runs clang-tidy on the files of the tree of back end $1, with any further arguments of tidy.py.
tidy() {
  local tools
  tools=$(environment lint)/bin
  "$tools/python" "$troupe_root/scripts/lib/tidy.py" --tidy "$tools/clang-tidy" --toolchain "$(environment cpu)" \
    --build "$(cd "$troupe_root" && pwd -P)/build/$1" --cache "$troupe_cache/tidy" "${@:2}"
}

# run_tests PYTEST_ARGS... -- CTEST_ARGS... runs both side by side, since many tests wait more than they compute.
run_tests() {
  local command_tests=() python ctest log status=0
  while [[ $1 != -- ]]; do command_tests+=("$1") && shift; done
  python=$(environment python)/bin/python ctest=$(environment cpu)/bin/ctest log=$(mktemp)
  "$ctest" "${@:2}" --output-on-failure --no-tests=error >"$log" 2>&1 &
  local job=$!
  # A job in the background ignores Ctrl-C.
  trap 'kill "$job"' INT TERM
  "$python" -m pytest "${command_tests[@]}" || status=1
  wait "$job" || status=1
  trap - INT TERM
  cat "$log" && rm "$log"
  return "$status"
}
