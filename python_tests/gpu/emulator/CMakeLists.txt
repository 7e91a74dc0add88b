# The real extension under AddressSanitizer and UBSan, with its CUDA files compiled as C++ against cuda_runtime.h here.
cmake_minimum_required(VERSION 3.24)
project(vgkern_sanitized LANGUAGES CXX)

set(root ${CMAKE_CURRENT_SOURCE_DIR}/../../..)
set(VGKERN_CUDA OFF CACHE BOOL "")
set(VGKERN_AMX OFF CACHE BOOL "")
add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
add_subdirectory(${root} extension)

# Sanitizers dominate the build time, so the instruction sets that the tests do not run are built without them.
foreach(name avx2 avx512 avx512bf16)
  if(TARGET ${name} AND NOT name STREQUAL TESTED_INSTRUCTION_SET)
    target_compile_options(${name} PRIVATE -g0 -fno-sanitize=all)
  endif()
endforeach()

# The portable build multiplies bfloat16 as the AMX build does, on the software model of AMX.
target_compile_definitions(portable PRIVATE VGKERN_TILE_MODEL="${CMAKE_CURRENT_SOURCE_DIR}/tile_model.h")

set_source_files_properties(${root}/csrc/cuda/launch.cu TARGET_DIRECTORY _C PROPERTIES LANGUAGE CXX)
target_sources(_C PRIVATE ${root}/csrc/cuda/launch.cu)
target_include_directories(_C PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(_C PRIVATE VGKERN_CUDA="emulated")
