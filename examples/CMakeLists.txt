# cmake -S examples -B FOLDER -DCMAKE_PREFIX_PATH=WHERE_NIBBLE_IS_INSTALLED
cmake_minimum_required(VERSION 3.25)
project(nibble_examples LANGUAGES C CXX)
find_package(nibble 0.1 REQUIRED)

add_executable(answer_c answer.c)
target_link_libraries(answer_c PRIVATE nibble::nibble)

add_executable(answer_cpp answer.cpp)
target_compile_features(answer_cpp PRIVATE cxx_std_20)
target_link_libraries(answer_cpp PRIVATE nibble::nibble)
