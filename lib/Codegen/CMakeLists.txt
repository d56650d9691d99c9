moe_add_library(MoeCodegen SOURCES
  Builder/KernelBuilder.cpp
  Builder/Memory.cpp
  Builder/Outliner.cpp
  Builder/TileBuilder.cpp
  Cpu/CpuLowering.cpp
  Gpu/GpuBuilder.cpp
  Gpu/WarpLowering.cpp
  Hopper/Accumulators.cpp
  Hopper/Epilogue.cpp
  Hopper/HopperLowering.cpp
  Hopper/Producers.cpp
  Hopper/Ring.cpp
  Hopper/WorkItem.cpp
  Kernels/Elementwise.cpp
  Kernels/Gemm.cpp
  Kernels/HostFunction.cpp
  Kernels/Route.cpp
  Kernels/Sort.cpp
  LINK MoeDialect)
