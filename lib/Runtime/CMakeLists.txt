if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/Host/CMakeLists.txt)
add_subdirectory(Host)
endif()
