// RUN: moe-opt %s --moe-plan-workspace --split-input-file --verify-diagnostics

// expected-error @below {{expected a host function of one block}}
func.func private @declared()
