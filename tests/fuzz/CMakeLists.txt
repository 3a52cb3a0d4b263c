add_executable(fuzz_api fuzz_api.c)
target_include_directories(fuzz_api PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
# Only the library's coverage should guide the search.
target_compile_options(fuzz_api PRIVATE -fno-sanitize=fuzzer-no-link)
target_link_options(fuzz_api PRIVATE -fsanitize=fuzzer)
target_link_libraries(fuzz_api PRIVATE logitkit)
