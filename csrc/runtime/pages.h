// Makes the page faults of a large, fresh output cheaper. Contents are always kept.
#pragma once

#include <cstdint>

namespace shapesafe {

// Asks for huge pages under [data, data + bytes) if that is safe to gain from, and says if it did.
bool advise_output(void* data, int64_t bytes);

// Call once, before writing all of [data, data + bytes) on `threads` threads.
void prepare_output(void* data, int64_t bytes, int threads);

}  // namespace shapesafe
