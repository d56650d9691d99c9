# The runtime links neither LLVM nor CUDA.
add_subdirectory(Host)
add_subdirectory(Model)

add_library(MoeRuntime STATIC
  Compressor.cpp
  CpuCeilings.cpp
  CpuDevice.cpp
  Cuda/CudaDevice.cpp
  Cuda/CudaExecutor.cpp
  Cuda/KernelChain.cpp
  Cuda/Libraries.cpp
  Cuda/NcclCommunicator.cpp
  Cuda/PeerAccess.cpp
  Cuda/PeerCommunicator.cpp
  Cuda/PipPackages.cpp
  Cuda/SharedGpu.cpp
  Executor.cpp
  Group.cpp
  GroupCommunicator.cpp
  HostCommunicator.cpp
  Instructions.cpp
  Loader.cpp
  LoopbackCommunicator.cpp
  Manifest.cpp
  ModuleImage.cpp
  Packer.cpp
  Peers.cpp
  PlanePacker.cpp
  Playback.cpp
  WeightChecks.cpp
  Weights.cpp)
target_include_directories(MoeRuntime PRIVATE ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(MoeRuntime PUBLIC MoeRuntimeHost ${CMAKE_DL_LIBS})

add_subdirectory(Api)
