add_subdirectory(moe-opt)
add_subdirectory(moe-run)
