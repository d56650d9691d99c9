moe_add_library(MoeImport
  SOURCES
    Activations.cpp
    BuildExperts.cpp
    BuildModule.cpp
    BuildRouting.cpp
    Formats.cpp
    Import.cpp
    LayerBuilder.cpp
    ListWeights.cpp
    Parameters.cpp
    ScalarFunction.cpp
    StackedExperts.cpp
    StatedFormats.cpp
    StoredFormat.cpp
    Weights.cpp
  LINK MoeDialect MoeRuntimeModel)
