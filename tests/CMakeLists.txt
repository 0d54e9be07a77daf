# One program for each folder of *_test.cpp files; it links the layer of the same name. pytest runs the test_*.py files.
find_library(RAPIDCHECK_LIBRARY rapidcheck PATHS ${NIBBLE_TEST_PREFIX}/lib NO_DEFAULT_PATH REQUIRED)
nibble_ship(${RAPIDCHECK_LIBRARY})

add_library(test_main STATIC main.cpp)
target_include_directories(test_main PUBLIC .)
# Searched last, because the oracles bring their own versions of fmt and other headers.
target_compile_options(test_main PUBLIC "SHELL:-idirafter ${NIBBLE_TEST_PREFIX}/include" -O1)
target_compile_definitions(test_main PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS)
target_link_libraries(test_main PUBLIC ${RAPIDCHECK_LIBRARY})

foreach(layer core formats io text ops reference cpu cuda models quantize engine selftest bench)
  file(GLOB sources CONFIGURE_DEPENDS ${layer}/*_test.cpp)
  if(sources AND TARGET nibble_${layer})
    add_executable(${layer}_test ${sources})
    target_link_libraries(${layer}_test PRIVATE test_main nibble_${layer})
    add_test(NAME ${layer} COMMAND ${layer}_test)
    set_tests_properties(${layer} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1")
  endif()
endforeach()
target_link_libraries(selftest_test PRIVATE nibble_engine)  # For the back ends.
target_link_libraries(cpu_test PRIVATE nibble_selftest)
if(NIBBLE_CUDA)
  target_link_libraries(cuda_test PRIVATE nibble_selftest)
  add_executable(watchdog_test cuda/watchdog.cpp)
  target_link_libraries(watchdog_test PRIVATE test_main nibble_cuda)
  add_test(NAME watchdog COMMAND watchdog_test)
  set_tests_properties(watchdog PROPERTIES TIMEOUT 60)
endif()

add_executable(scripted_server server/scripted_server.cpp)
target_compile_options(scripted_server PRIVATE -O0)
target_link_libraries(scripted_server PRIVATE nibble_server)

add_executable(draft_probe engine/draft_probe.cpp)
target_link_libraries(draft_probe PRIVATE nibble_engine)
