# Builds against an installed logitkit, or against a checkout given as LOGITKIT_SOURCE_DIR.
# CMAKE_PREFIX_PATH must lead to llama.cpp's include/ and lib/.
cmake_minimum_required(VERSION 3.21)
project(logitkit_examples LANGUAGES C CXX)

if(LOGITKIT_SOURCE_DIR)
  add_subdirectory(${LOGITKIT_SOURCE_DIR} logitkit)
else()
  find_package(logitkit 0.1 REQUIRED)
endif()
find_path(LLAMA_INCLUDE_DIR llama.h REQUIRED)
find_library(LLAMA_LIBRARY llama REQUIRED)

foreach(source direct.c chain.cpp)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_include_directories(${name} SYSTEM PRIVATE ${LLAMA_INCLUDE_DIR})
  target_link_libraries(${name} PRIVATE logitkit::logitkit ${LLAMA_LIBRARY})
endforeach()
