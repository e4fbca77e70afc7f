cmake_minimum_required(VERSION 3.24)
project(shapesafe LANGUAGES CXX)

option(SHAPESAFE_CUDA "Compile the CUDA kernels with nvcc" OFF)
option(SHAPESAFE_STRICT "Make warnings errors" OFF)
option(SHAPESAFE_CUDA_ON_HOST "For tests: run every CUDA thread on the host" OFF)
option(SHAPESAFE_SANITIZE "For tests: check addresses and alignment" OFF)
set(SHAPESAFE_SOURCES_DIGEST "" CACHE STRING "Lets a checkout notice that its build is stale")
set(SHAPESAFE_CUDA_ARCHITECTURES "" CACHE STRING "The cards to build for, if not all")
set(SHAPESAFE_MODULE _C CACHE STRING "The name of the Python module")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB cpp_sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*/*.cpp)
file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/*/*.cu)

set(module ${SHAPESAFE_MODULE})
pybind11_add_module(${module} NO_EXTRAS ${cpp_sources})
# The generator expression stops Visual Studio from adding a folder for the configuration.
set_target_properties(${module} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "$<1:${CMAKE_BINARY_DIR}>")
target_include_directories(${module} PRIVATE csrc)
target_compile_definitions(${module} PRIVATE SHAPESAFE_MODULE=${module})
set_property(SOURCE csrc/module.cpp PROPERTY
  COMPILE_DEFINITIONS SHAPESAFE_SOURCES_DIGEST="${SHAPESAFE_SOURCES_DIGEST}")

if(NOT MSVC)
  # A fused multiply-add would round differently from the reference.
  set(cxx_flags -Wall -Wextra -ffp-contract=off -fno-strict-aliasing)
  # Returning a py::tuple as a py::object needs std::move in C++17, but GCC 13 moves it anyway.
  list(APPEND cxx_flags -Wno-redundant-move)
  if(SHAPESAFE_STRICT)
    list(APPEND cxx_flags -Werror)
  endif()
  if(SHAPESAFE_SANITIZE)
    set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
    list(APPEND cxx_flags ${sanitizers} -O1 -g1)
    target_link_options(${module} PRIVATE ${sanitizers})
  endif()
  target_compile_options(${module} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps the symbols of the static CUDA and C++ runtimes from meeting torch's own.
  target_link_options(${module} PRIVATE "LINKER:--exclude-libs,ALL")
endif()

if(SHAPESAFE_CUDA_ON_HOST)
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX)
  # Optimising pybind11's templates would be a third of the build, and tests nothing.
  file(GLOB bindings csrc/module.cpp csrc/*/bindings.cpp csrc/*/planner.cpp csrc/*/at_once.cpp)
  set_source_files_properties(${bindings} PROPERTIES COMPILE_OPTIONS -O0)
  target_sources(${module} PRIVATE ${cuda_sources})
  target_compile_definitions(${module} PRIVATE SHAPESAFE_WITH_CUDA)
elseif(SHAPESAFE_CUDA)
  enable_language(CUDA)
  target_sources(${module} PRIVATE ${cuda_sources})
  target_compile_definitions(${module} PRIVATE SHAPESAFE_WITH_CUDA)
  if(NOT SHAPESAFE_CUDA_ARCHITECTURES)
    set(SHAPESAFE_CUDA_ARCHITECTURES "75-real;80-real;89-real;90")
  endif()
  set_target_properties(${module} PROPERTIES
    CUDA_ARCHITECTURES "${SHAPESAFE_CUDA_ARCHITECTURES}"
    CUDA_RUNTIME_LIBRARY Static)
  set(cuda_flags --fmad=false)
  if(SHAPESAFE_STRICT)
    list(APPEND cuda_flags --Werror=all-warnings)
  endif()
  target_compile_options(${module} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
endif()
