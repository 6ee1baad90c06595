# cmake -S examples/cmake -B build && cmake --build build && build/layers
cmake_minimum_required(VERSION 3.18)
project(layers CXX)

find_package(OpenCL REQUIRED)
find_program(CLTUNE cltune REQUIRED)

# The export needs no device. To ship your own winners, add `--results` and a folder of results
# files, and list those files under DEPENDS. Or export the header once, and commit it.
set(DEVICES all CACHE STRING "The stored devices whose winners go into the header")
add_custom_command(
    OUTPUT gemm.h
    COMMAND ${CLTUNE} export --space gemm --device ${DEVICES} --size any --out gemm.h
    VERBATIM)

add_executable(layers layers.cpp gemm.h)
target_include_directories(layers PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(layers PRIVATE OpenCL::OpenCL)
