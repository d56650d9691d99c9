moe_add_library(MoeDriver SOURCES
  Compiler.cpp
  Jit.cpp
  Llvm.cpp
  Ptx.cpp
  LINK MoeTransforms MoeRuntime)
