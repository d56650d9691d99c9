moe_add_tool(moe-run SOURCES
  Advice.cpp
  Combinations.cpp
  Console.cpp
  Destinations.cpp
  Emit.cpp
  HubCache.cpp
  Inputs.cpp
  Job.cpp
  Layer.cpp
  Loads.cpp
  Options.cpp
  PlanReport.cpp
  PlanSummary.cpp
  PlanTrials.cpp
  Report.cpp
  Settings.cpp
  Survey.cpp
  TensorFiles.cpp
  moe-run.cpp
  LINK MoeCheck MoeDriver MoeExecution)
target_compile_definitions(moe-run-main PRIVATE MOE_VERSION="${PROJECT_VERSION}")
