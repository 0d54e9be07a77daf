# The Python package. The build folder gets one that can be imported, and a wheel takes it with all that is installed.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind REQUIRED)

set(package ${CMAKE_CURRENT_BINARY_DIR}/nibble)
# In a domain of its own, the module's exception translator never sees another module's exceptions.
nanobind_add_module(_native STABLE_ABI NB_DOMAIN nibble NB_SUPPRESS_WARNINGS native.cpp)
target_link_libraries(_native PRIVATE nibble::nibble)
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../..")
foreach(name __init__.py __main__.py py.typed)
  configure_file(nibble/${name} ${package}/${name} COPYONLY)
endforeach()
nanobind_add_stub(python_package MODULE nibble._native OUTPUT ${package}/_native.pyi DEPENDS _native
                  PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} INCLUDE_PRIVATE)

if(SKBUILD)
  install(TARGETS _native DESTINATION .)
  install(FILES ${package}/_native.pyi DESTINATION .)
endif()
