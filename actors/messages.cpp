#include <troupe/actors/messages.hpp>

namespace troupe {

void announce_messages(caf::actor_system_config& config) {
  config.add_message_type<Announce>("Announce")
      .add_message_type<Batch>("Batch")
      .add_message_type<Cancel>("Cancel")
      .add_message_type<Dismiss>("Dismiss")
      .add_message_type<Done>("Done")
      .add_message_type<Event>("Event")
      .add_message_type<Failed>("Failed")
      .add_message_type<Flush>("Flush")
      .add_message_type<Gather>("Gather")
      .add_message_type<Gathered>("Gathered")
      .add_message_type<Gone>("Gone")
      .add_message_type<Group>("Group")
      .add_message_type<Halt>("Halt")
      .add_message_type<HeldOutRecord>("HeldOutRecord")
      .add_message_type<Hello>("Hello")
      .add_message_type<Joined>("Joined")
      .add_message_type<Load>("Load")
      .add_message_type<Open>("Open")
      .add_message_type<Opened>("Opened")
      .add_message_type<Outcome>("Outcome")
      .add_message_type<Pull>("Pull")
      .add_message_type<Pulled>("Pulled")
      .add_message_type<Pulse>("Pulse")
      .add_message_type<Ready>("Ready")
      .add_message_type<Release>("Release")
      .add_message_type<Request>("Request")
      .add_message_type<Route>("Route")
      .add_message_type<Save>("Save")
      .add_message_type<Saved>("Saved")
      .add_message_type<Seek>("Seek")
      .add_message_type<Status>("Status")
      .add_message_type<StepRecord>("StepRecord")
      .add_message_type<StepReport>("StepReport")
      .add_message_type<Welcome>("Welcome")
      .add_message_type<Whole>("Whole")
      .add_message_type<Withdraw>("Withdraw")
      .add_message_type<Work>("Work");
}

}  // namespace troupe
