cmake_minimum_required(VERSION 3.21)
project(logitkit VERSION 0.3.0 LANGUAGES C)

option(LOGITKIT_WERROR "Treat compiler warnings as errors" OFF)
option(LOGITKIT_CUDA "Build the CUDA kernels, with nvcc" OFF)
option(LOGITKIT_TESTS "Build the C tests" OFF)
option(LOGITKIT_FUZZ "Build the fuzzer, with clang" OFF)
set(LOGITKIT_SANITIZE "" CACHE STRING "Sanitizers that stop at the first fault, as in -fsanitize")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# The contract rounds every product before it is added.
set(flags -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra)
if(LOGITKIT_WERROR)
  list(APPEND flags -Werror)
endif()
if(SKBUILD AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  list(APPEND flags -fno-plt -fno-semantic-interposition) # for calls into the shared C library
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
add_compile_options($<$<CONFIG:>:-O3>) # for a parent project with no build type

if(LOGITKIT_SANITIZE)
  add_compile_options(-fsanitize=${LOGITKIT_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${LOGITKIT_SANITIZE})
endif()
if(LOGITKIT_FUZZ)
  # Tracing comparisons would slow the vector loops several times over.
  add_compile_options(-fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp)
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_INSTALL_INCLUDEDIR logitkit/include)
  set(CMAKE_INSTALL_LIBDIR logitkit/lib)
endif()
add_subdirectory(csrc)

if(LOGITKIT_TESTS)
  enable_testing()
  add_subdirectory(tests/c)
endif()
if(LOGITKIT_FUZZ)
  add_subdirectory(tests/fuzz)
endif()

if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  include(UseCython)
  # The modules share one copy of the C library, and so its threads and instruction set.
  get_target_property(isas logitkit LOGITKIT_ISAS)
  list(TRANSFORM isas PREPEND logitkit_)
  add_library(logitkit_shared SHARED $<TARGET_OBJECTS:logitkit>)
  target_link_libraries(logitkit_shared PRIVATE ${isas} logitkit)
  install(TARGETS logitkit_shared DESTINATION logitkit/kernels)
  set(CMAKE_INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

  set(directives boundscheck=False,wraparound=False,cdivision=True,auto_pickle=False)
  foreach(name _arrays _attention _call _chain _dlpack _gradient _launch _ops _results _rows _settings
               _shards _slots)
    cython_transpile(src/logitkit/kernels/${name}.pyx LANGUAGE C OUTPUT_VARIABLE source
                     CYTHON_ARGS -3 -X ${directives} -I ${PROJECT_SOURCE_DIR}/src)
    python_add_library(${name} MODULE ${source} WITH_SOABI)
    target_compile_definitions(${name} PRIVATE NPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION)
    target_include_directories(${name} PRIVATE csrc csrc/include)
    target_link_libraries(${name} PRIVATE logitkit_shared Python::NumPy)
    install(TARGETS ${name} DESTINATION logitkit/kernels)
  endforeach()
endif()
