add_library(MoeRuntimeModel STATIC
  ChooseLayer.cpp
  Config.cpp
  Families.cpp
  Family.cpp
  Formula.cpp
  Settings.cpp
  TensorNames.cpp)
target_link_libraries(MoeRuntimeModel PUBLIC MoeRuntimeHost)
# This runs once for a layer, and adds to the size of the C library.
target_compile_options(MoeRuntimeModel PRIVATE -Os)

# The built-in families, as a string for Families.cpp.
file(READ Families.json families)
file(CONFIGURE OUTPUT Families.json.inc CONTENT "R\"json(@families@)json\"\n" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS Families.json)
target_include_directories(MoeRuntimeModel SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
