add_subdirectory(moe-opt)
