# A library of its own, which Python loads at the first CUDA array.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Newer GPUs compile the last one's PTX when they first load it.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "logitkit needs CUDA 12.4 or newer, found ${CMAKE_CUDA_COMPILER_VERSION}")
endif()

add_library(logitkit_cuda MODULE launch.cu host/job.c host/run.c host/scratch.c host/slots.c)
target_include_directories(logitkit_cuda PRIVATE .. platform)
target_link_libraries(logitkit_cuda PRIVATE logitkit)
set_target_properties(logitkit_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                               CUDA_RUNTIME_LIBRARY Static)
# The contract rounds every product before it is added.
set(flags -fmad=false -lineinfo --threads=0 -Xcompiler=-Wall,-Wextra)
if(LOGITKIT_WERROR)
  list(APPEND flags -Werror=all-warnings)
endif()
target_compile_options(logitkit_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
if(SKBUILD)
  install(TARGETS logitkit_cuda DESTINATION logitkit/lib)
endif()
