#include "support/models.hpp"
#include <troupe/engine/sources/task_feed.hpp>

using namespace troupe;

TEST_CASE("a source's results stay in order when a resumed run has admitted fewer picks than before") {
  CheckpointState start;
  start.source = {.has_saved = true, .next = 4, .open = {{1, {.row = 0}}}, .due = {{6, {.index = 0}}}};
  const Dataset data;
  TaskFeed feed(test::tiny_run(), data, PickReader{data}, start);
  feed.finish({{.index = 1}}, /*end=*/4);
  const SourceState state = feed.state();
  REQUIRE(state.due.size() == 2);
  CHECK(state.due[1].before == 6);
}
