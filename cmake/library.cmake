# The shared library, and what `cmake --install` puts under a prefix.
add_library(nibble_shared SHARED $<TARGET_OBJECTS:nibble_api>)
add_library(nibble::nibble ALIAS nibble_shared)
target_link_libraries(nibble_shared PRIVATE nibble_api)
target_include_directories(nibble_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_options(nibble_shared PRIVATE LINKER:--no-undefined LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)
set_target_properties(nibble_shared PROPERTIES OUTPUT_NAME nibble EXPORT_NAME nibble
                                               SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

# The Python half of `nibble eval`, where the program looks for it.
file(GLOB scripts CONFIGURE_DEPENDS python/nibble_eval/*.py)
foreach(script IN LISTS scripts)
  cmake_path(GET script FILENAME name)
  configure_file(${script} lib/nibble_eval/${name} COPYONLY)
endforeach()

install(TARGETS nibble DESTINATION bin)
if(SKBUILD)  # A wheel cannot hold a link, and would hold a second copy.
  set(links NAMELINK_SKIP)
endif()
install(TARGETS nibble_shared EXPORT nibble LIBRARY DESTINATION lib ${links})
install(FILES ${scripts} DESTINATION lib/nibble/nibble_eval)
install(DIRECTORY include/ DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(nibble-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/nibble-config-version.cmake DESTINATION lib/cmake/nibble)
install(EXPORT nibble NAMESPACE nibble:: FILE nibble-config.cmake DESTINATION lib/cmake/nibble)
