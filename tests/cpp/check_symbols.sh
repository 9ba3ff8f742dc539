#!/usr/bin/env bash
# Fails if objects built for one instruction set define a function that the linker could choose for
# callers outside it. Usage: check_symbols.sh NM LEVEL OBJECT...
set -euo pipefail
symbols=$("$1" --demangle --defined-only --extern-only "${@:3}")
grep -q "widelane::$2::kKernels" <<<"$symbols"
! grep -E ' [TW] ' <<<"$symbols" | grep -v "widelane::$2::"
