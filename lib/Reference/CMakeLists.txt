moe_add_library(MoeReference
  SOURCES
    Cost.cpp
    Interpreter.cpp
    Products.cpp
    Reference.cpp
    Routing.cpp
    ScalarProgram.cpp
  LINK MoeDialect MoeRuntimeHost)
