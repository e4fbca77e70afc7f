// Makes the page faults of a large, fresh output cheaper.
#pragma once

#include <cstdint>

namespace shapesafe {

// Call once, before writing all of [data, data + bytes). It is only advice: contents are kept.
void advise_output(void* data, int64_t bytes);

}  // namespace shapesafe
