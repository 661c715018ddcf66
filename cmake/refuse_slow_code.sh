#!/bin/sh
# Runs nvcc, and fails if ptxas reports a spill, or a wait for wgmma that it added, which is only an "info" to ptxas.
report=$("$@" 2>&1)
status=$?
[ -z "$report" ] || printf '%s\n' "$report" >&2
case $report in
  *"Potential Performance Loss"* | *"warpgroup.wait is injected"* | *"Registers are spilled"*)
    echo "error: a tuned kernel spills registers or serializes wgmma" >&2
    exit 1
    ;;
esac
exit $status
