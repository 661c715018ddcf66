#!/bin/sh
# Installs a build, moves the installation, and builds and runs the C and C++ examples against it outside the tree.
# Usage: installed.sh CMAKE BUILD [options for the examples' configuration]
set -eux
cmake=$1
build=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$cmake" --install "$build" --prefix "$work/staged"
mv "$work/staged" "$work/prefix"
cp -R "$(dirname "$0")/../examples" "$work/examples"
cd "$work"

# Nothing but the C ABI is exported, and nothing of NVIDIA's is needed to load it.
library=$(find prefix -name libgemm8.so)
test -z "$(nm -D --defined-only "$library" | grep -v ' gemm8_')"
test -z "$(readelf -d "$library" | grep -E 'NEEDED.*lib(cu|nv)')"

strict="-Wall -Wextra -Wpedantic -Werror"
"$cmake" -S examples -B build -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_C_FLAGS_DEBUG="$strict" -DCMAKE_CXX_FLAGS_DEBUG="-Wall -Wextra -Werror" "$@"
"$cmake" --build build

test "$(build/scaled_mm | xargs)" = "1.25 -0.375 2.5 -0.5 -127.5 -1"
build/linear
build/trtllm_flow build plan.json > built.txt
build/trtllm_flow run plan.json > ran.txt
grep -F "product: $(sed -n 's/up to 16 tokens: //p' built.txt), chosen by the plan" ran.txt
if [ -e "$build/gemm8" ]; then
  prefix/bin/gemm8 info
  test "$(prefix/bin/gemm8 prefix)" = "$(realpath prefix)"
fi
