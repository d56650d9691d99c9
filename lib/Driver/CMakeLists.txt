moe_add_library(MoeDriver SOURCES
  Cache.cpp
  Compiler.cpp
  Host.cpp
  Jit.cpp
  Llvm.cpp
  Ptx.cpp
  LINK MoeTransforms MoeRuntime)
