// Makes the page faults of a large, fresh output cheaper. Contents are always kept.
#pragma once

#include <cstdint>

namespace shapesafe {

// Asks for huge pages under [data, data + bytes) once a loop has run long enough to gain.
void advise_output(void* data, int64_t bytes);

// Call once, before writing all of [data, data + bytes) on `threads` threads. Takes huge pages
// where they gain, and says whether `map_pages` would help.
bool needs_mapping(void* data, int64_t bytes, int threads);

// Maps small pages many at a time, which is cheaper than a fault on each. Do it for a piece that
// fits the cache just before writing it, and the zeros that the system wrote are still there.
void map_pages(void* data, int64_t bytes);

// Both, for a kernel that does not write in such pieces. Call once, before writing all of [data,
// data + bytes) on `threads` threads.
void prepare_output(void* data, int64_t bytes, int threads);

}  // namespace shapesafe
