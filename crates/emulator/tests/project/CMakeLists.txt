cmake_minimum_required(VERSION 3.24)
project(emulated CXX)
set(CMAKE_CUDA_ARCHITECTURES native)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

set(CMAKE_CUDA_SEPARABLE_COMPILATION ON)
add_library(twice STATIC twice.cu)
add_executable(app main.cpp kernels.cu)
target_link_libraries(app twice CUDA::cublas CUDA::cusparse)

enable_testing()
add_test(NAME app COMMAND app)
