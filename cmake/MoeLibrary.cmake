# Helpers for targets that include MLIR. They share one precompiled header,
# which cuts the compile time of a typical pass from 20 s to a few.

add_library(MoeCompilerFlags INTERFACE)
target_include_directories(MoeCompilerFlags INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/lib)
target_include_directories(MoeCompilerFlags SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/include)
target_compile_options(MoeCompilerFlags INTERFACE
  $<$<CXX_COMPILER_ID:Clang>:-fpch-instantiate-templates>
  "$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
# The compiler's time goes into LLVM, so its own code is built for build speed.
if(NOT CMAKE_BUILD_TYPE)
  target_compile_options(MoeCompilerFlags INTERFACE -O1)
endif()
target_link_libraries(MoeCompilerFlags INTERFACE MoeStaticMlir)

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/Precompiled.cpp CONTENT "")
add_library(MoePrecompiled OBJECT ${PROJECT_BINARY_DIR}/Precompiled.cpp)
target_link_libraries(MoePrecompiled PRIVATE MoeCompilerFlags)
target_precompile_headers(MoePrecompiled PRIVATE ${PROJECT_SOURCE_DIR}/cmake/Precompiled.h)

# moe_add_library(name SOURCES ... [LINK ...])
function(moe_add_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINK" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC ${ARG_LINK} MoeCompilerFlags)
  target_precompile_headers(${name} REUSE_FROM MoePrecompiled)
  add_dependencies(${name} MoeGenerated)
endfunction()

# moe_add_tool(name SOURCES ... LINK ...)
#
# The sources go into a library because executables are compiled with -fPIE,
# which a header precompiled with -fPIC does not match.
function(moe_add_tool name)
  moe_add_library(${name}-main ${ARGN})
  add_executable(${name} ${PROJECT_BINARY_DIR}/Precompiled.cpp)
  target_link_libraries(${name} PRIVATE ${name}-main)
endfunction()

add_custom_target(MoeGenerated)
add_dependencies(MoePrecompiled MoeGenerated)

# moe_tablegen(input.td output.inc flags...)
function(moe_tablegen input output)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${output})
  get_filename_component(folder ${path} DIRECTORY)
  file(MAKE_DIRECTORY ${folder})
  list(TRANSFORM MLIR_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE includes)
  add_custom_command(OUTPUT ${path}
    COMMAND ${MOE_TABLEGEN} ${ARGN} ${includes} -I${PROJECT_SOURCE_DIR}/include
            ${CMAKE_CURRENT_SOURCE_DIR}/${input} -o ${path} -d ${path}.d --write-if-changed
    DEPENDS ${input}
    DEPFILE ${path}.d)
  string(MAKE_C_IDENTIFIER ${output} target)
  add_custom_target(${target} DEPENDS ${path})
  add_dependencies(MoeGenerated ${target})
endfunction()
