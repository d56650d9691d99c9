add_library(MoeRuntimeHost STATIC
  Balance.cpp
  Checkpoint.cpp
  Cores.cpp
  DType.cpp
  InputFile.cpp
  Json.cpp
  MatrixView.cpp
  Narrowing.cpp
  Npy.cpp
  OutputFiles.cpp
  Placement.cpp
  Quantised/DecodedCheckpoint.cpp
  Quantised/Formats.cpp
  Quantised/Matrix.cpp
  Quantised/ModulePattern.cpp
  Quantised/Opener.cpp
  Quantised/Parts.cpp
  Quantised/Quantisation.cpp
  Quantised/Quantise.cpp
  Quantised/ReadCompressedTensors.cpp
  Quantised/ReadFp8.cpp
  Quantised/ReadGptq.cpp
  Quantised/ReadModelOpt.cpp
  Quantised/Readers.cpp
  Quantised/Schemes.cpp
  RandomSource.cpp
  Safetensors.cpp
  Shape.cpp
  TensorFile.cpp
  Thread.cpp
  ThreadPool.cpp)
target_include_directories(MoeRuntimeHost PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(MoeRuntimeHost PUBLIC MoeTarget nlohmann_json::nlohmann_json Threads::Threads
  ${CMAKE_DL_LIBS})

# Gigabytes pass through these loops, and GCC vectorises them only at -O3.
set_source_files_properties(
  DType.cpp Narrowing.cpp Quantised/Matrix.cpp Quantised/Quantise.cpp RandomSource.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
# std::regex reports a bad pattern by an exception, which does not leave this file.
set_source_files_properties(Quantised/ModulePattern.cpp PROPERTIES COMPILE_OPTIONS -fexceptions)
