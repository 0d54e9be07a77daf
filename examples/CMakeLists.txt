# cmake -S examples -B FOLDER -DCMAKE_PREFIX_PATH=WHERE_NIBBLE_IS_INSTALLED
cmake_minimum_required(VERSION 3.25)
project(nibble_examples LANGUAGES C CXX)
find_package(nibble 0.1 REQUIRED)

add_executable(chat_c chat.c)
target_link_libraries(chat_c PRIVATE nibble::nibble)

add_executable(chat_cpp chat.cpp)
target_compile_features(chat_cpp PRIVATE cxx_std_20)
target_link_libraries(chat_cpp PRIVATE nibble::nibble)

add_executable(serve serve.cpp)
target_compile_features(serve PRIVATE cxx_std_20)
target_link_libraries(serve PRIVATE nibble::nibble)
