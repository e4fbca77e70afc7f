#include "runtime/parallel.h"

namespace shapesafe {
namespace {

ThreadEntries entries{};

struct Team {
  int64_t parts;
  RunParts run;
  void* loop;
};

// OpenMP may start fewer threads than it was asked for, as it does inside another parallel loop.
void run_share_of_team(void* context) {
  const Team& team = *static_cast<Team*>(context);
  const int64_t size = entries.team_size(), share = (team.parts + size - 1) / size;
  const int64_t first = entries.place_in_team() * share;
  if (first < team.parts) team.run(first, std::min(team.parts, first + share), team.loop);
}

}  // namespace

void use_threads(const ThreadEntries& given) { entries = given; }

bool has_threads() { return entries.torch_parallel_for || entries.start_team; }

void run_on_threads(int64_t parts, int threads, RunParts run, void* loop) {
  if (entries.torch_parallel_for) {
    entries.torch_parallel_for(0, parts, 1, run, loop);
  } else if (entries.start_team) {
    // The team keeps torch's size, since GCC's OpenMP ends the threads that a team leaves out.
    Team team{parts, run, loop};
    entries.start_team(run_share_of_team, &team, threads, 0);
  } else {
    run(0, parts, loop);
  }
}

}  // namespace shapesafe
