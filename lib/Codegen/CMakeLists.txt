moe_add_library(MoeCodegen SOURCES
  Builder/KernelBuilder.cpp
  Builder/Memory.cpp
  Builder/Outliner.cpp
  Builder/TileBuilder.cpp
  Builder/Window.cpp
  Cpu/Blocking.cpp
  Cpu/CpuLowering.cpp
  Cpu/MicroKernels.cpp
  Gpu/GpuBuilder.cpp
  Gpu/WarpLowering.cpp
  Hopper/Accumulators.cpp
  Hopper/Consumer.cpp
  Hopper/Epilogue.cpp
  Hopper/HopperLowering.cpp
  Hopper/Producers.cpp
  Hopper/Queue.cpp
  Hopper/Ring.cpp
  Hopper/WorkItem.cpp
  Kernels/Dispatchers.cpp
  Kernels/Elementwise.cpp
  Kernels/Gemm.cpp
  Kernels/HostFunction.cpp
  Kernels/Replicated.cpp
  Kernels/Route.cpp
  Kernels/Sort.cpp
  Kernels/Tables.cpp
  LINK MoeDialect)
