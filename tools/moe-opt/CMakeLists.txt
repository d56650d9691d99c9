moe_add_tool(moe-opt SOURCES moe-opt.cpp LINK MoeTransforms)
