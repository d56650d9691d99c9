moe_add_library(MoeTransforms SOURCES
  ConvertMoeToLlvm.cpp
  ConvertMoeToRuntime.cpp
  ConvertMoeToTile.cpp
  ConvertTileToNvvm.cpp
  ConvertTileToVector.cpp
  ExpandMatmul.cpp
  Fuse.cpp
  Layer.cpp
  Manifest.cpp
  MergeKernels.cpp
  PackWeights.cpp
  Pipelines.cpp
  PlanWorkspace.cpp
  Scheduling/CostModel.cpp
  Scheduling/Overrides.cpp
  Scheduling/Search.cpp
  Scheduling/Tiling.cpp
  SelectSchedule.cpp
  LINK MoeCodegen)
