find_package(GTest REQUIRED)

add_executable(moe-unit-tests
  CheckpointTest.cpp
  DTypeTest.cpp
  GroupTest.cpp
  JsonTest.cpp
  ModuleImageTest.cpp
  PeerAccessTest.cpp
  PlacementTest.cpp
  PlaybackTest.cpp
  TargetTest.cpp
  TensorFileTest.cpp
  ThreadPoolTest.cpp)
target_include_directories(moe-unit-tests PRIVATE ${PROJECT_SOURCE_DIR}/lib)
target_link_libraries(moe-unit-tests PRIVATE MoeRendezvous MoeRuntime MoeTarget
  GTest::gtest_main)
# Optimising GoogleTest's macros takes far longer than running them.
target_compile_options(moe-unit-tests PRIVATE -O0)
